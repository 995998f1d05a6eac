"""Opens pages in a browser tab, and reads them as a person would."""

from tests.release.test_json import berth as run_command
from tests.whatif.questions import write

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}

_NAVIGATE = "(fragment) => new Promise((done) => { addEventListener('popstate', () => done()); %s })"
_ROWS = """(table) => {
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const rows = [];
  for (const row of table.tBodies[0].rows) {
    const texts = [...row.cells].map((cell) => cell.textContent.trim());
    if (row.matches(".note")) rows.at(-1).why = texts[0];
    else rows.push(Object.fromEntries(texts.map((text, index) => [titles[index], text])));
  }
  return rows;
}"""
_FACTS = "(list) => Object.fromEntries([...list.children].map((it) => [...it.children].map((it) => it.textContent)))"
_LAYOUT_FAULTS = r"""() => {
  const faults = [], width = document.documentElement.clientWidth;
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = document.createRange();
  const boxes = (node, start, end) => {
    range.setStart(node, start);
    range.setEnd(node, end);
    return [...range.getClientRects()];
  };
  for (let node; (node = texts.nextNode()); ) {
    if (node.parentElement.closest("script, option, .unseen, details:not([open]) p")) continue;
    const lines = boxes(node, 0, node.length);
    const edge = Math.min(width, node.parentElement.closest(".card")?.getBoundingClientRect().right ?? width);
    if (lines.some((box) => box.right > edge)) faults.push(`runs off: ${node.data}`);
    if (lines.length > 1 && node.length / lines.length < 7 && node.parentElement.matches("td .name")) {
      faults.push(`squeezed: ${node.data}`);
    }
    for (const { 0: figure, index } of node.data.matchAll(/(?<![\w.-])\d[\d,.]*(?:m|[KMGT]i|%)?(?![\w-])/g)) {
      if (boxes(node, index, index + figure.length).length > 1) faults.push(`broken number: ${figure}`);
    }
  }
  return document.documentElement.scrollWidth > width ? [...faults, "scrolls sideways"] : faults;
}"""


def html_of(folder, command, *documents):
    """Return the file of the page that a command, given as one text, makes from the documents."""
    status, html = run_command(
        *command.split(), "--offline", "-f", write(folder / "input.json", *documents), "-o", "html"
    )
    assert status != 2
    return saved(folder, html)


def saved(folder, html):
    file = folder / f"page-{len(list(folder.glob('*.html')))}.html"
    file.write_bytes(html)
    return file


class Viewer:
    """`faults` collects every script error, console message, dialog, and request for anything but the page itself."""

    def __init__(self, tab):
        self.tab, self.faults = tab, []
        tab.on("pageerror", self._fault)
        tab.on("console", self._fault)
        tab.on("dialog", lambda dialog: (self._fault(dialog), dialog.dismiss()))
        tab.on("request", lambda request: request.is_navigation_request() or self._fault(request))

    def _fault(self, event):
        self.faults.append(event)

    def open(self, file, fragment="", screen=DESKTOP):
        self.tab.set_viewport_size(screen)
        if self.tab.url.startswith(file.as_uri()):
            self.tab.goto("about:blank")
        self.tab.goto(f"{file.as_uri()}#{fragment}")
        self.tab.wait_for_selector("main:not([aria-busy])")

    def go(self, fragment):
        self.tab.evaluate(_NAVIGATE % "location.hash = fragment", fragment)

    def click(self, name, within="body"):
        self.tab.locator(within).get_by_role("link", name=name).first.click()

    def search(self, text):
        self.tab.get_by_role("searchbox").fill(text)

    def back(self):
        self.tab.evaluate(_NAVIGATE % "history.back()")

    def text(self, selector="main"):
        return self.tab.locator(selector).first.text_content()

    def rows(self, table):
        """Return the rows of the table with this id, each as its cells by the column's title."""
        return self.tab.locator(f'table[id="{table}"]').evaluate(_ROWS)

    def cells(self, table, *titles):
        return [tuple(row.get(title, "") for title in titles) for row in self.rows(table)]

    def column(self, table, title):
        return [row[title] for row in self.rows(table)]

    def facts(self, within="main"):
        return self.tab.locator(f"{within} dl").first.evaluate(_FACTS)

    def layout_faults(self):
        return self.tab.evaluate(_LAYOUT_FAULTS)
