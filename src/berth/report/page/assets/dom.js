// Makes elements. Text is only ever appended as text, so nothing from a cluster can become markup.

/** Returns an element. `selector` is a tag with classes, such as "p.quiet". Empty children are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  return element;
}

function card(title, ...children) {
  return el("section.card", title && el("h3", title), children);
}

function badge(text, tone) {
  return el(`span.badge.${tone}`, text);
}

/** Returns a list of terms and their values, without the terms that have none. */
function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  return el(
    "dl.facts",
    known.map(([term, value]) => el("div", el("dt", term), el("dd", value))),
  );
}
