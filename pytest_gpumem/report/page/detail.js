// Everything known about one test. Only the open test has elements or charts.

const FIGURES = JSON.parse(document.getElementById("figures").textContent);
const detail = document.getElementById("detail");

function showDetail(test) {
  for (const node of detail.querySelectorAll(".chart")) Plotly.purge(node);
  if (!test) {
    fill(detail, [element("p", { class: "muted" }, "No test to show.")]);
    return;
  }
  const charts = [];
  const chart = (figure, classes = "chart") => {
    const node = element("div", { class: classes });
    charts.push([node, figure]);
    return node;
  };
  const messages = test.failures.map((failure) => failure.message).join("\n");
  fill(detail, [
    element("h2", {}, test.nodeid),
    tags(test),
    test.failures.map(({ check, code, phase, fixture, message }) => {
      const section = fixture ? `fixture ${fixture}` : phase;
      const [kind, title] = code?.endsWith("improved") ? ["gain", "improved"] : ["failure", check];
      return callout(kind, section ? `${title} in ${section}` : title, message);
    }),
    test.hints.filter((hint) => !messages.includes(hint)).map((hint) => callout("hint", "hint", hint)),
    figureTiles(test),
    test.capacities.length && [heading("Capacities", "numbers that must not fall"), capacityTable(test.capacities)],
    partsOfPeak(test),
    Object.values(test.timeline).some((rows) => rows.length) && [
      heading("Timeline", "the highest level in each stretch of time; short stretches are widened"),
      chart(timelineChart(test, detail.clientWidth)),
    ],
    test.fullest && [
      heading(Object.keys(test.cards).length > 1 ? `On the fullest card, GPU ${test.fullest.device}` : "On the card", [
        test.fullest.text, fillsLittle(test.cards[test.fullest.device]) && "; the card's capacity is off the scale",
      ]),
      test.cards[test.fullest.device].levels.length && chart(cardChart(test, test.fullest.device, detail.clientWidth), "chart low"),
    ],
    traceTables(test),
    test.sweeps.filter((sweep) => sweep.axes.length && sweep.points.length).map(
      (sweep) => [heading("Sweep", sweep.name), chart(sweepChart(sweep))],
    ),
    spansDevices(test) && [
      heading("Devices"),
      chart(devicesChart(test)),
      figureTable(["Device"], Object.entries(test.devices).map(([device, figures]) => [[`GPU ${device}`], figures])),
    ],
    test.phases.length && [heading("Phases", "each counted from the level at which it began"), sectionTable("Phase", test, test.phases)],
    test.fixtures.length && [heading("Wider fixtures", "charged to themselves"), sectionTable("Fixture", test, test.fixtures)],
    test.processes.length && [heading("Processes"), processTable(test.processes)],
    [...test.phases, ...test.fixtures].filter(hasSites).map(foldedTrace),
  ]);
  for (const [node, figure] of charts) draw(node, figure);
}

const notesOf = (owner) => owner.notes.length && element("small", {}, owner.notes.join("; "));

// An idle card is news only when it was meant to share the work.
function spansDevices({ devices, failures }) {
  const rises = Object.keys(FIGURES).filter((name) => !FIGURES[name].least && name !== "total");
  const busy = Object.values(devices).filter((figures) => rises.some((name) => figures[name]));
  return busy.length > 1 || failures.some(({ check }) => check === "max_imbalance");
}

function callout(kind, title, text) {
  return element("div", { class: `callout ${kind}` }, element("b", {}, title), element("pre", {}, text));
}

function tags(test) {
  const facts = [test.model, test.quant, test.gpu, test.line ? `${test.path}:${test.line}` : test.path];
  return element("p", { class: "tags" },
    element("span", { class: "tag", "data-verdict": test.verdict }, test.verdict),
    test.remark && element("span", { class: test.outcome === "failed" && !test.failures.length ? "tag alarm" : "tag" }, test.remark),
    facts.filter(Boolean).map((fact) => element("span", { class: "tag" }, fact)),
    test.notes.map((note) => element("span", { class: "tag caveat" }, note)),
  );
}

// Few tests use pinned or unified memory.
function figuresIn(owners) {
  return Object.keys(FIGURES).filter(
    (name) => highest(owners.flatMap((owner) => [owner[name], owner.baseline?.[name]])) >= FIGURES[name].least,
  );
}

function figureTiles(test) {
  return element("div", { class: "figures" }, figuresIn([test]).map((name) => {
    const recorded = test.baseline?.[name];
    return element("div", { title: FIGURES[name].meaning },
      element("small", {}, name),
      sized(test[name], "strong"),
      Number.isFinite(recorded) && element("small", {}, `baseline ${size(recorded)}`),
      name === "peak" && test.estimate && element("small", {}, `estimate ${size(test.estimate.peak)}`),
    );
  }));
}

function figureTable(names, rows) {
  const shown = figuresIn(rows.map(([, figures]) => figures));
  const cells = ([labels, figures]) => [...labels, ...shown.map((name) => sized(figures[name]))];
  return table([...names, ...shown], rows.map(cells), names.length);
}

function capacityTable(capacities) {
  return table(["Capacity", "against baseline"], capacities.map(([name, fixture, costs, change, hasFallen]) => [
    [element("code", {}, name), element("small", {}, [fixture && `fixture ${fixture}`, costs].filter(Boolean).join(": "))],
    element("span", hasFallen ? { class: "up" } : {}, change),
  ]));
}

function processTable(processes) {
  return figureTable(["Process", "Device"], processes.flatMap((process) => {
    const name = () => [element("code", {}, `${process.pid} ${process.command}`), notesOf(process)];
    const devices = Object.entries(process.devices);
    const unknown = Object.fromEntries(Object.keys(FIGURES).map((figure) => [figure, null]));
    return devices.length
      ? devices.map(([device, figures]) => [[name(), `GPU ${device}`], figures])
      : [[[name(), ""], unknown]];
  }));
}

function sectionTable(noun, test, sections) {
  const failed = new Set(test.failures.map((failure) => failure[noun.toLowerCase()]));
  const columns = [
    [noun, (s) => [element("code", failed.has(s.name) ? { class: "up" } : {}, s.name), notesOf(s)]],
    ["peak", (s) => sized(s.peak)],
    sections.some((s) => s.baseline) && ["against baseline", (s) => s.change],
    sections.some((s) => s.estimate) && ["estimate", (s) => s.estimate && [
      sized(s.estimate.peak), element("small", {}, `used ${size(s.estimate.actual)}`),
    ]],
    ...figuresIn(sections).slice(1).map((name) => [name, (s) => sized(s[name])]),
  ].filter(Boolean);
  return table(columns.map(([name]) => name), sections.map((s) => columns.map(([, cell]) => cell(s))));
}

function hasSites({ trace }) {
  return trace && (trace.out_of_memory || trace.peak.length || trace.residual.length);
}

function traceTables(section) {
  if (!hasSites(section)) return [];
  const { out_of_memory: ranOut, peak, residual, complete } = section.trace;
  const groups = [
    ["The allocation that ran out", ranOut ? [ranOut] : []],
    ["Held at the peak", peak],
    ["Held at the end", residual],
  ];
  return groups.filter(([, sites]) => sites.length).map(([title, sites]) => [
    heading(title, !complete && "the history overflowed, so lines may be missing"),
    siteTable(sites),
  ]);
}

function siteTable(sites) {
  const largest = highest(sites.map((site) => site.size)) || 1;
  return table(["Line", "GPU", "Allocations", "Size"], sites.map((site) => [
    [
      element("code", {}, site.code || site.file),
      element("small", {},
        site.line && `${site.file}:${site.line} in ${site.function}`,
        site.backward && ", in its backward pass",
        site.library && ` → ${site.library}`,
      ),
    ],
    String(site.device),
    grouped(site.count),
    [sized(site.size), element("div", { class: "bar", style: `width: ${(100 * site.size) / largest}%` })],
  ]));
}

function foldedTrace(section) {
  const node = element("details", {}, element("summary", {}, `Lines that hold memory in ${section.name}`));
  node.addEventListener("toggle", () => node.append(element("div", {}, partsOfPeak(section), traceTables(section))), { once: true });
  return node;
}
