// Writes numbers for people, as berth.model.quantity and berth.base.text do.

const NUMBERS = new Intl.NumberFormat("en");
const BINARY_UNITS = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

function number(value) {
  return NUMBERS.format(value);
}

function counted(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** Only a share that is wholly taken reads 100%, and only one that is wholly free reads 0%. */
function percent(share) {
  const rounded = Math.round(100 * share);
  return `${share > 0 && share < 1 ? Math.min(Math.max(rounded, 1), 99) : rounded}%`;
}

function amount(resource, value) {
  if (resource === "cpu") return value % 1000 ? `${value}m` : String(value / 1000);
  const isBytes = ["memory", "ephemeral-storage"].includes(resource) || resource.startsWith("hugepages-");
  const power = isBytes ? BINARY_UNITS.findLastIndex((_, index) => value >= 1024 ** (index + 1)) : -1;
  return power < 0 ? String(value) : `${Math.floor((value * 10) / 1024 ** (power + 1)) / 10}${BINARY_UNITS[power]}`;
}

/** Returns "before → after", or one of them if they are equal or the other is null. */
function change(before, after) {
  return before === null || after === null || before === after ? (after ?? before) : `${before} → ${after}`;
}

function compare(a, b) {
  return a < b ? -1 : a > b ? 1 : 0;
}

/** Returns a text that sorts as people expect a name to: n2 before n10. */
function natural(name) {
  return name.replace(/\d+/g, (digits) => digits.padStart(12, "0"));
}
