// Sizes and elements. Outside text enters the page only as text nodes and attribute values.

const UNITS = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];

const unitOf = (bytes) => UNITS.find(([, factor]) => Math.abs(bytes) >= factor) ?? UNITS.at(-1);
const grouped = (number) => number.toLocaleString("en-US");
const highest = (numbers) => numbers.reduce((a, b) => Math.max(a, b ?? 0), 0);
const distinct = (items) => [...new Set(items)];

// As Python prints them, ties to even, so that a figure reads the same here and in a message.
const twoDecimals = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 2, maximumFractionDigits: 2, roundingMode: "halfEven", useGrouping: false,
}).format;

function size(bytes) {
  if (bytes === null) return "not measured";
  const [name, factor] = unitOf(bytes);
  return `${factor === 1 ? bytes : twoDecimals(bytes / factor)} ${name}`;
}

const signed = (bytes) => (bytes ? (bytes > 0 ? "+" : "") + size(bytes) : "same");

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

// Skips what is empty or false, so that `condition && child` works.
function fill(node, children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const heading = (text, remark) => element("h3", {}, text, remark && element("small", {}, remark));

function sized(bytes, tag = "span") {
  const attributes = bytes === null ? { class: "unknown" } : { title: `${grouped(bytes)} bytes` };
  return element(tag, attributes, size(bytes));
}

// Columns after the first `textColumns` hold numbers.
function table(names, rows, textColumns = 1) {
  const line = (tag, cells) => element("tr", {}, cells.map(
    (cell, index) => element(tag, index < textColumns ? {} : { class: "number" }, cell),
  ));
  return element("div", { class: "rows" }, element("table", {},
    element("thead", {}, line("th", names)),
    element("tbody", {}, rows.map((cells) => line("td", cells))),
  ));
}
