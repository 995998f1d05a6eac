// Keeps what the page shows in the URL's fragment, so that Back works and a view can be linked to.

function route() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function fragment(state) {
  const given = Object.entries(state).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `#${new URLSearchParams(given).toString().replaceAll("%2F", "/")}`;
}

/** Returns the address of another view. The workload that `capacity` draws stays the same. */
function addressOf(state) {
  return fragment({ ...state, drawn: route().drawn });
}

function link(state, ...children) {
  return withAttributes(el("a", children), { href: addressOf(state) });
}

/** Returns a link that changes part of the present view. `id` lets it keep the focus when the view is drawn again. */
function control(id, changes, ...children) {
  const href = fragment({ ...route(), ...changes });
  return withAttributes(el("a", children), { href, id, "data-control": "" });
}

/** Shows a state without scrolling or moving the focus. With `replace`, Back does not return to the present one. */
function adjust(address, { replace = false } = {}) {
  const focused = document.activeElement.id;
  history[replace ? "replaceState" : "pushState"]({ seen: true }, "", address);
  dispatchEvent(new Event("adjusted"));
  document.getElementById(focused)?.focus({ preventScroll: true });
}

/** Returns a drop-down list that sets one key of the state. `options` are pairs of a value and its text. */
function chooser(label, key, options) {
  const choices = options.map(([value, text]) => withAttributes(el("option", text), { value }));
  const select = withAttributes(el("select", choices), { id: `choose-${key}` });
  select.selectedIndex = Math.max(
    options.findIndex(([value]) => value === route()[key]),
    0,
  );
  select.addEventListener("change", () => adjust(fragment({ ...route(), [key]: select.value })));
  return el("label.chooser", el("span.quiet", label), select);
}
