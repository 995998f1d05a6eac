"""What the dispatcher needs to know about each kind of job."""
