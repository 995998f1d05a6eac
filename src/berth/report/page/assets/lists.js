// Long lists and sortable tables. Only the first rows are drawn, so a list of 150,000 is as quick as one of 50.

const FIRST_ROWS = 50;
const MORE_ROWS = 200;

/** Returns the items to draw of the list `id`, and a line that says how many are left and offers them. */
function firstOf(id, items, first = FIRST_ROWS) {
  const shown = items.slice(0, Number(route()[`${id}.rows`]) || first);
  const left = items.length - shown.length;
  if (!left) return [shown, null];
  const step = Math.min(left, MORE_ROWS);
  const more = control(`${id}.more`, { [`${id}.rows`]: shown.length + step }, `Show ${number(step)} more`);
  more.dataset.control = "replace";
  return [shown, el("p.more", el("span.quiet", `${number(shown.length)} of ${number(items.length)} shown`), more)];
}

/**
 * Returns a table. A column has a `title` and a `cell` function. It may have:
 * `order`, a function to sort by; `descending`, if the greatest comes first; `style`, a class for its cells;
 * and `optional`, to be left out when no row that is shown fills it. `noteOf` gives a line below a row.
 */
function table(id, columns, items, { first, sortedBy, toneOf, noteOf } = {}) {
  const asked = route()[`${id}.sort`] ?? sortedBy ?? "";
  const isReversed = asked.startsWith("-");
  const column = columns.find(({ title, order }) => order && title === asked.replace(/^-/, ""));
  const isDescending = Boolean(column?.descending) !== isReversed;
  const [shown, more] = firstOf(id, column ? sorted(items, column.order, isDescending) : items, first);
  const cells = new Map(columns.map((one) => [one, shown.map(one.cell)]));
  const drawn = columns.filter((one) => !one.optional || cells.get(one).some(Boolean));

  const heading = (one) => {
    const next = { [`${id}.sort`]: one === column && !isReversed ? `-${one.title}` : one.title };
    const title = one.order ? control(`${id}.by.${columns.indexOf(one)}`, next, one.title) : one.title;
    const direction = one === column ? (isDescending ? "descending" : "ascending") : null;
    return withAttributes(el(`th.${one.style ?? ""}`, title), { scope: "col", "aria-sort": direction });
  };
  const cell = (one, index) => {
    const content = cells.get(one)[index];
    return withAttributes(el(`td.${one.style ?? ""}`, content && el("div", content)), { "data-title": one.title });
  };
  const rows = shown.map((item, index) => {
    const note = noteOf?.(item, shown[index - 1]);
    return [
      el(
        `tr.${toneOf?.(item) ?? ""}`,
        drawn.map((one) => cell(one, index)),
      ),
      note && el("tr.note", withAttributes(el("td", note), { colspan: drawn.length })),
    ];
  });
  const whole = el("table", el("thead", el("tr", drawn.map(heading))), el("tbody", rows));
  return [el("div.table", withAttributes(whole, { id })), more];
}

function sorted(items, order, isDescending) {
  const keys = items.map(order);
  const sign = isDescending ? -1 : 1;
  return [...keys.keys()].sort((a, b) => sign * compare(keys[a], keys[b])).map((index) => items[index]);
}

/** Lays out as a list of cards each table that is too wide for its place, whatever the width of the screen. */
function fitTables() {
  const holders = [...document.querySelectorAll(".table")];
  for (const holder of holders) holder.classList.remove("stacked");
  const tooWide = holders.filter((holder) => holder.scrollWidth > holder.clientWidth);
  for (const holder of tooWide) holder.classList.add("stacked");
}
