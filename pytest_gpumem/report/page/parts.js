// A traced peak by kind of memory and by module, beside its baseline's.

const KINDS = JSON.parse(document.getElementById("kinds").textContent);
const MOST_MODULES = 6;

function partsOfPeak({ kinds, modules, baseline, grown }) {
  if (!kinds) return [];
  // A module may be called "constructor", which every object seems to have.
  const sizeIn = (sizes, key) => (sizes ? (Object.hasOwn(sizes, key) ? sizes[key] : 0) : null);
  const kindRows = Object.entries(KINDS)
    .map(([kind, name]) => [name, sizeIn(kinds, kind), sizeIn(baseline?.kinds, kind)])
    .filter(([, now, before]) => now || before);
  if (!kindRows.length) return [];
  const paths = grown.length ? grown : Object.keys(modules ?? {}).sort((a, b) => modules[b] - modules[a]);
  const moduleRows = paths.slice(0, MOST_MODULES).map(
    (path) => [element("code", {}, path), sizeIn(modules, path), sizeIn(baseline?.modules, path)],
  );
  const rest = paths.length - moduleRows.length;
  return element("div", { class: "parts" },
    element("section", {},
      heading("Peak by kind", baseline && !baseline.kinds && "its baseline was recorded without a trace"),
      pairedBars("Kind", kindRows),
    ),
    moduleRows.length && element("section", {},
      heading(grown.length ? "Modules that grew" : "Peak by module", rest && `and ${grouped(rest)} more`),
      pairedBars("Module", moduleRows),
    ),
  );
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
