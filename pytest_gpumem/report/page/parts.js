// A traced peak by kind of memory and by module, beside its baseline's.

const KINDS = JSON.parse(document.getElementById("kinds").textContent);
const MOST_MODULES = 5;

function partsOfPeak({ kinds, modules, baseline, grown }) {
  if (!kinds) return [];
  // A module may be called "constructor", which every object seems to have.
  const sizeIn = (sizes, key) => (sizes ? (Object.hasOwn(sizes, key) ? sizes[key] : 0) : null);
  const kindRows = Object.entries(KINDS)
    .map(([kind, name]) => [name, sizeIn(kinds, kind), sizeIn(baseline?.kinds, kind)])
    .filter(([, now, before]) => now || before);
  if (!kindRows.length) return [];
  const paths = grown.length ? grown : Object.keys(modules ?? {}).sort((a, b) => modules[b] - modules[a]);
  const shown = paths.slice(0, MOST_MODULES);
  const parent = sharedParent(shown);
  const moduleRows = shown.map((path) => [
    element("code", { title: path }, parent ? path.slice(parent.length + 1) : path),
    sizeIn(modules, path),
    sizeIn(baseline?.modules, path),
  ]);
  const remarks = [
    paths.length > shown.length && `${shown.length} of ${grouped(paths.length)}`,
    parent && `in ${parent}`,
  ];
  return element("div", { class: "parts" },
    element("section", {},
      heading("Peak by kind", baseline && !baseline.kinds && "its baseline was recorded without a trace"),
      pairedBars("Kind", kindRows),
    ),
    moduleRows.length && element("section", {},
      heading(grown.length ? "Modules that grew" : "Peak by module", remarks.filter(Boolean).join(", ")),
      pairedBars("Module", moduleRows),
    ),
  );
}

function sharedParent(paths) {
  const [first = [], ...others] = paths.map((path) => path.split(".").slice(0, -1));
  const differs = first.findIndex((name, depth) => others.some((other) => other[depth] !== name));
  return first.slice(0, differs < 0 ? undefined : differs).join(".");
}

// Each row is a name, a size, and the baseline's size or null.
function pairedBars(noun, rows) {
  const largest = highest(rows.flatMap(([, ...sizes]) => sizes)) || 1;
  const bar = (bytes, tone) => element("div", {
    class: `bar ${tone}`, style: `width: ${(100 * Math.max(bytes, 0)) / largest}%`,
  });
  const compared = rows.some(([, , before]) => before !== null);
  return table([noun, "now", ...(compared ? ["baseline", "change"] : [])], rows.map(([name, now, before]) => [
    [name, bar(now, "now"), compared && bar(before, "before")],
    sized(now),
    ...(compared ? [sized(before), element("span", { class: now > before ? "up" : "muted" }, signed(now - before))] : []),
  ]));
}
