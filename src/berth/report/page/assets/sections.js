// Draws the report's sections and findings, which are the ones that a terminal prints.

const FIRST_SECTIONS = 20;
const FIRST_REPORT_ROWS = 20;
const FIGURE = /^[-+]?[\d,.]+[A-Za-z%]{0,2}(\/[\d,]+| of [\d,]+| \(\d+%\))?$/;

function lineView({ text, tone, indent, isCommand }) {
  return el(`p.${tone}.${indent ? "indented" : ""}`, isCommand ? el("code", text) : linked(text));
}

/** Commands are all shown, so that nobody copies a part of them for the whole. */
function linesView(id, lines) {
  const [shown, more] = lines.some((line) => line.isCommand) ? [lines] : firstOf(id, lines);
  return [shown.map(lineView), more];
}

function reportTable(id, { header, rows }) {
  const columns = header.map((title, index) => {
    const isFigure = rows.every(({ cells }) => FIGURE.test(cells[index]));
    const isProse = rows.some(({ cells }) => cells[index].length > 30 && cells[index].includes(" "));
    const cell = ({ cells }) => cells[index] && (isFigure ? cells[index] : linked(cells[index]));
    return { title, cell, style: isFigure ? "figure" : isProse ? "prose" : "", optional: true };
  });
  return table(id, columns, rows, { first: FIRST_REPORT_ROWS, toneOf: (row) => row.tone });
}

function sectionView(id, { title, tone, blocks }) {
  const runs = [];
  for (const block of blocks) {
    if (!block.rows && Array.isArray(runs.at(-1))) runs.at(-1).push(block);
    else runs.push(block.rows ? block : [block]);
  }
  const parts = runs.map((run, index) => (run.rows ? reportTable : linesView)(`${id}.${index}`, run));
  return el(`section.card.${tone}`, title && el("h3", linked(title)), parts);
}

function sectionsView(id, sections, first = FIRST_SECTIONS) {
  const [shown, more] = firstOf(id, sections, first);
  return [shown.map((section, index) => sectionView(`${id}.${index}`, section)), more];
}

/** The report has the gravest finding last, for a terminal. Here it comes first. */
function findingsSection() {
  const count = model.findings.filter((line) => !line.indent).length;
  const tone = model.findings.some((line) => line.tone === "warning") ? "warning" : "plain";
  const blocks = withIndented(model.findings)
    .reverse()
    .flat()
    .map((line) => ({ ...line, tone: line.tone === "warning" ? "plain" : line.tone }));
  return { title: counted(count, "finding"), tone, blocks };
}

/** Returns the parts of the report whose text passes a test. A section whose title passes comes first, and whole. */
function sectionsWhere(test) {
  const passes = groupBy([...model.sections, { ...findingsSection(), title: "Findings" }], ({ title }) => test(title));
  const narrowed = (passes.get(false) ?? []).map((section) => ({
    ...section,
    blocks: blocksWhere(section.blocks, test),
  }));
  return [...(passes.get(true) ?? []), ...narrowed].filter((section) => section.blocks.length);
}

/** Returns what the report says about a node or a workload. */
function mentionsView(subject) {
  const sections = sectionsWhere(mentions(subject));
  return sections.length > 0 && [el("h3.about", "In the answer"), sectionsView("about", sections)];
}

/** Returns the blocks in groups: a table, or a line with the indented lines below it. */
function withIndented(blocks) {
  const groups = [];
  for (const block of blocks) {
    if (block.indent && groups.length && !groups.at(-1)[0].rows) groups.at(-1).push(block);
    else groups.push([block]);
  }
  return groups;
}

function blocksWhere(blocks, test) {
  return withIndented(blocks).flatMap((group) => {
    if (!group[0].rows) return group.some((line) => test(line.text)) ? group : [];
    const rows = group[0].rows.filter((row) => row.cells.some(test));
    return rows.length ? [{ ...group[0], rows }] : [];
  });
}
