"""What the web page shows beside a report: the nodes and their pods. `assets` has its markup, styles and scripts."""
