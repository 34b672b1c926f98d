// The list of tests and its filters. It grows a page at a time, so thousands stay quick.

const PAGE = 100;
const tests = JSON.parse(document.getElementById("data").textContent); // worst first
const [search, order, count, clear, more, list, scroller] = [
  "search", "order", "count", "clear", "more", "tests", "scroller",
].map((id) => document.getElementById(id));

const descending = (figure) => (a, b) => (figure(b) ?? -Number.MAX_VALUE) - (figure(a) ?? -Number.MAX_VALUE);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  worst: () => 0,
  peak: descending((test) => test.peak),
  growth: descending((test) => (test.baseline && test.peak !== null ? test.peak - test.baseline.peak : null)),
  residual: descending((test) => test.residual),
  name: (a, b) => byName(a.nodeid, b.nodeid),
};

const seen = new Map();
for (const test of tests) {
  // Merged files may hold a test twice, and each needs a link of its own.
  seen.set(test.nodeid, (seen.get(test.nodeid) ?? 0) + 1);
  const repeat = seen.get(test.nodeid) > 1 ? { n: seen.get(test.nodeid) } : {};
  test.link = `#${new URLSearchParams({ test: test.nodeid, ...repeat })}`;
  test.words = [
    test.nodeid, test.model, test.quant, test.gpu, test.verdict, test.remark,
    ...test.notes, ...test.failures.map((failure) => failure.check),
  ].join(" ").toLowerCase();
}

let matches = [];
let open = null;

function applyFilters() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = document.querySelector("#verdicts [aria-pressed=true]")?.dataset.verdict;
  const cell = document.querySelector("#models [aria-pressed=true]")?.dataset;
  const inCell = (test) => test.model === cell.model && (test.quant || "none") === cell.quant && (test.gpu ?? "") === cell.card;
  matches = tests
    .filter((test) => (!verdict || test.verdict === verdict) && (!cell || inCell(test)))
    .filter((test) => words.every((word) => test.words.includes(word)))
    .sort(ORDERS[order.value]);
  count.textContent = `${grouped(matches.length)} of ${grouped(tests.length)} tests`;
  clear.hidden = !(words.length || verdict || cell);
  list.replaceChildren();
  scroller.scrollTop = 0;
  extendList();
}

function extendList() {
  list.append(...matches.slice(list.children.length, list.children.length + PAGE).map(listItem));
  more.hidden = list.children.length === matches.length;
}

function listItem(test) {
  const [file, ...name] = test.nodeid.split("::");
  const button = element("button", { "data-verdict": test.verdict, "aria-current": test === open, title: test.nodeid },
    element("span", {},
      element("code", {}, name.join("::") || file),
      element("span", { class: "number" }, sized(test.peak)),
    ),
    element("span", {},
      element("small", {}, element("b", {}, test.verdict), [test.remark, file].filter(Boolean).map((fact) => ` · ${fact}`)),
      element("small", { class: "number" }, test.change),
    ),
  );
  button.addEventListener("click", () => {
    go(test);
    const { top } = detail.getBoundingClientRect();
    if (top < 0 || top > 0.8 * innerHeight) detail.scrollIntoView();
  });
  return element("li", {}, button);
}

function show(test) {
  open = test;
  [...list.children].forEach((item, index) => item.firstChild.setAttribute("aria-current", matches[index] === test));
  showDetail(test);
}

function go(test) {
  show(test);
  if (test) location.hash = test.link;
}

function followLink() {
  const test = tests.find(({ link }) => link === location.hash) ?? tests[0];
  if (test !== open) show(test);
}

function release(selector) {
  for (const button of document.querySelectorAll(selector)) button.setAttribute("aria-pressed", false);
}

for (const group of ["#verdicts", "#models"]) {
  document.querySelector(group)?.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (!button) return;
    const pressed = button.getAttribute("aria-pressed") === "true";
    release("[aria-pressed=true]");
    button.setAttribute("aria-pressed", !pressed);
    applyFilters();
    if (!matches.includes(open)) go(matches[0]);
  });
}
clear.addEventListener("click", () => {
  search.value = "";
  release("[aria-pressed=true]");
  applyFilters();
  if (!open) go(matches[0]);
});
search.addEventListener("input", applyFilters);
search.addEventListener("keydown", ({ key }) => key === "Enter" && go(matches[0]));
order.addEventListener("change", applyFilters);
more.addEventListener("click", extendList);
addEventListener("hashchange", followLink);
// Plotly copies its colours when it draws.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showDetail(open));

applyFilters();
followLink();
