// Each chart is a function from plain data to Plotly's traces and layout.

const MOST_LABELLED_PHASES = 12;
const MOST_SHADED_PHASES = 200;
const MOST_DROPS = 16;
const STAGE_TINTS = { forward: "teal", backward: "violet", optimizer: "amber" };
const STAGE_STRIP = 0.06; // of the timeline's height
const LEAST_SHARE_OF_CARD = 0.2; // a test that fills less would be a flat line on the card's scale
const MOST_CURVES = 24;
const [LETTER_WIDTH, TICK_WIDTH, PADDING] = [5, 75, 44]; // pixels, as are the next
const TIMELINE_MARGIN = { l: 72, r: 112, b: 28, autoexpand: false }; // fixed, so that two charts line up
const plotWidth = (width) => width - PADDING - TIMELINE_MARGIN.l - TIMELINE_MARGIN.r;

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const seriesColor = (index) => color(["accent", "teal", "violet", "amber", "green", "muted"][index % 6]);
const translucent = (hex, alpha) => `rgba(${hex.match(/\w\w/g).map((h) => parseInt(h, 16))},${alpha})`;

// Plotly reads tags and entities in labels, links included.
const label = (text) => String(text).replace(/[&<>]/g, (char) => `&#${char.charCodeAt(0)};`);

function draw(node, { traces, layout, top, isSize = true }) {
  const [unit, factor] = isSize ? unitOf(top) : ["", 1];
  const scaled = (y) => (y === null ? null : y / factor);
  const axis = { gridcolor: color("line"), zerolinecolor: color("line"), automargin: true };
  return Plotly.newPlot(
    node,
    traces.map((trace) => ({
      hoverinfo: "text",
      hovertext: trace.y.map((y) => `${trace.name}: ${size(y)}`),
      ...trace,
      y: trace.y.map(scaled),
    })),
    {
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(node).fontFamily, size: 12, color: color("muted") },
      margin: { l: 10, r: 10, t: 24, b: 10 },
      showlegend: true,
      legend: { x: 1.01, y: 1, tracegroupgap: 0 },
      hoverlabel: { bgcolor: color("card"), bordercolor: color("line"), font: { color: color("text") } },
      ...layout,
      xaxis: { ...axis, showgrid: false, zeroline: false, ticklabelstandoff: 6, ...layout.xaxis },
      yaxis: { ...axis, rangemode: "tozero", ticksuffix: ` ${unit} `, exponentformat: "none" },
    },
    { displayModeBar: false, responsive: true },
  );
}

// A 2 ms phase beside a 20 s load would vanish, so short stretches are widened.
function timeAxis(moments, width) {
  const times = distinct(moments).sort((a, b) => a - b);
  const least = (times.at(-1) - times[0]) / (2 * times.length);
  const places = new Map();
  let place = 0;
  times.forEach((time, index) => {
    place += index ? Math.max(time - times[index - 1], least) : 0;
    places.set(time, place);
  });
  const clock = (time) => (time < 1 ? `${+(time * 1000).toPrecision(3)} ms` : `${+time.toFixed(2)} s`);
  const ticks = times.slice(0, 1);
  const apart = (place * TICK_WIDTH) / Math.max(plotWidth(width), TICK_WIDTH);
  for (const time of times) {
    const last = ticks.at(-1);
    if (places.get(time) - places.get(last) > apart && clock(time) !== clock(last)) ticks.push(time);
  }
  return {
    at: (time) => places.get(time),
    xaxis: { tickvals: ticks.map((time) => places.get(time)), ticktext: ticks.map(clock), tickangle: 0, range: [0, place] },
  };
}

const shadedPhases = (test) => (test.phases.length > MOST_SHADED_PHASES ? [] : test.phases);

function timeAxisOf(test, width) {
  return timeAxis([
    ...Object.values(test.timeline).flat().flatMap((row) => row.slice(0, 2)),
    ...shadedPhases(test).flatMap((phase) => [phase.start, phase.end]),
    ...test.stages.flatMap(({ start, end }) => [start, end]),
  ], width);
}

function timelineChart(test, width) {
  const devices = Object.entries(test.timeline);
  const stretches = devices.flatMap(([, rows]) => rows);
  const phases = shadedPhases(test);
  const { at, xaxis } = timeAxisOf(test, width);
  const traces = devices.flatMap(([device, rows], index) => {
    const [name, tint] = [`GPU ${label(device)}`, seriesColor(index)];
    const corners = rows.flatMap(([start, end, top], i) => [
      ...(rows[i - 1]?.[1] === start ? [] : [[start, 0]]),
      [start, top], [end, top],
      ...(rows[i + 1]?.[0] === end ? [] : [[end, 0]]),
    ]);
    // Where stretches are few and long, the curve alone would hide how much of a peak stayed.
    const drops = rows.filter((row) => row[3] < row[2]);
    return [
      {
        name: devices.length > 1 ? name : "highest", legendgroup: name, mode: "lines",
        x: corners.map(([time]) => at(time)), y: corners.map(([, level]) => level),
        line: { color: tint, width: 1.5 }, fill: "tozeroy",
        fillcolor: translucent(tint, 0.2 / Math.sqrt(devices.length)),
      },
      drops.length && drops.length <= MOST_DROPS && {
        name: devices.length > 1 ? `${name}, held` : "held", legendgroup: name,
        showlegend: devices.length === 1, mode: "markers", cliponaxis: false,
        x: drops.map((row) => at(row[1])), y: drops.map((row) => row[3]), marker: { color: tint, size: 6 },
      },
    ].filter(Boolean);
  });
  const top = highest(stretches.map((row) => row[2]));
  traces.push(...limitTraces(test, phases, at, xaxis.range), ...stageTraces(test.stages, at, top));
  const shapes = phases.map((phase) => ({
    type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, x0: at(phase.start), x1: at(phase.end),
    fillcolor: translucent(color("muted"), 0.08), line: { width: 1, color: color("card") },
  }));
  const labelled = phases.length > MOST_LABELLED_PHASES ? [] : phases;
  const depths = labelled.map(
    (inner) => labelled.filter((p) => p !== inner && p.start <= inner.start && inner.end <= p.end).length,
  );
  const annotations = labelled.map((phase, index) => {
    const share = (at(phase.end) - at(phase.start)) / xaxis.range[1];
    const room = Math.floor((share * plotWidth(width)) / LETTER_WIDTH);
    return {
      text: label(phase.name.length > room ? `${phase.name.slice(0, Math.max(room - 1, 1))}…` : phase.name),
      hovertext: label(phase.name), showarrow: false, font: { color: color("text") },
      x: (at(phase.start) + at(phase.end)) / 2, yref: "paper", y: 1, yanchor: "bottom",
      yshift: 16 * (highest(depths) - depths[index]),
    };
  });
  const margin = { ...TIMELINE_MARGIN, t: 24 + 16 * highest(depths) };
  return { traces, layout: { xaxis, shapes, annotations, margin }, top };
}

// A strip under the curve, which says what the model was doing.
function stageTraces(stages, at, top) {
  return Object.entries(STAGE_TINTS).flatMap(([name, tint]) => {
    const spans = stages.filter((stage) => stage.name === name);
    const y = -STAGE_STRIP * top;
    return spans.length ? [{
      name, mode: "lines+markers", line: { color: color(tint), width: 9 }, cliponaxis: false,
      // An optimizer's step can be too short to see as a line.
      marker: { symbol: "line-ns", size: 6, line: { color: color(tint), width: 2 } },
      x: spans.flatMap(({ start, end }) => [at(start), (at(start) + at(end)) / 2, at(end), null]),
      y: spans.flatMap(() => [y, y, y, null]),
      hovertext: spans.flatMap((_, index) => Array(4).fill(`${name} ${index + 1}`)),
    }] : [];
  });
}

const fillsLittle = ({ capacity, room }) => capacity - room < LEAST_SHARE_OF_CARD * capacity;

// The same time, counted from zero. It has the scale of the whole card, unless the test fills little.
function cardChart(test, device, width) {
  const { capacity, reserved, room, lacks_context: lacksContext, levels } = test.cards[device];
  const { at, xaxis } = timeAxisOf(test, width);
  const rows = (test.timeline[device] ?? []).slice(0, levels.length);
  const band = (name, tint, levelOf) => ({
    name, mode: "lines", line: { color: color(tint), width: 1.5 },
    x: rows.flatMap(([start, end]) => [at(start), at(end)]),
    y: rows.flatMap((_, index) => Array(2).fill(levelOf(...levels[index]))),
    fill: "tonexty", fillcolor: translucent(color(tint), 0.2),
  });
  const outside = Math.max(capacity - room - reserved, 0);
  const most = highest(levels.flat());
  const showsCard = !fillsLittle(test.cards[device]);
  const showsContext = !lacksContext && (showsCard || most >= LEAST_SHARE_OF_CARD * (most + outside));
  const traces = [
    band("requested", "accent", (requested) => requested),
    band("reserved", "teal", (_, held) => held),
    showsContext && band("+ context", "muted", (_, held) => held + outside),
    showsCard && { name: "capacity", mode: "lines", x: xaxis.range, y: [capacity, capacity], line: { color: color("red"), width: 1.5 } },
  ].filter(Boolean);
  return { traces, layout: { xaxis, margin: { ...TIMELINE_MARGIN, t: 6 } }, top: showsCard ? capacity : most + outside * showsContext };
}

// A phase's figures count from the level at which it began, so each limit is drawn as far from
// the top of the curve as it is from the figure that it was compared with.
function limitTraces(test, phases, at, whole) {
  const kinds = [
    ["baseline", "amber", "dash", (s) => s.baseline && [s.baseline.peak, s.peak]],
    ["estimate", "violet", "dot", (s) => s.estimate && [s.estimate.peak, s.estimate.actual ?? s.peak]],
  ];
  return kinds.flatMap(([name, tint, dash, limitOf]) => {
    const trace = { name, mode: "lines", x: [], y: [], hovertext: [], line: { color: color(tint), dash, width: 2 } };
    for (const section of [test, ...phases]) {
      const [limit, figure] = limitOf(section) ?? [];
      const worst = Object.keys(section.devices).find((d) => section.devices[d].peak === section.peak);
      if (figure == null || limit == null || !test.timeline[worst]) continue;
      const within = test.timeline[worst].filter(
        ([start, end]) => section === test || (section.start < (start + end) / 2 && (start + end) / 2 < section.end),
      );
      if (!within.length) continue;
      const y = highest(within.map((row) => row[2])) - figure + limit;
      const [from, to] = section === test ? whole : [at(section.start), at(section.end)];
      const text = `${name} of ${label(section.name || "the test")}: ${size(limit)}`;
      trace.x.push(from, (from + to) / 2, to, null);
      trace.y.push(y, y, y, null);
      trace.hovertext.push(text, text, text, "");
    }
    return trace.x.length ? [trace] : [];
  });
}

function devicesChart(test) {
  const devices = Object.entries(test.devices);
  const traces = ["peak", "residual", "reserved", "non_torch"]
    .map((name, index) => ({
      name, type: "bar", marker: { color: seriesColor(index) },
      x: devices.map(([device]) => `GPU ${label(device)}`), y: devices.map(([, figures]) => figures[name]),
    }))
    .filter((trace) => trace.y.some(Boolean));
  return { traces, layout: { bargap: 0.5 }, top: highest(traces.flatMap((trace) => trace.y)) };
}

// The numeric axis with the most values runs along the bottom; the others pick the curve.
function sweepChart({ axes, points }) {
  const valuesOf = (axis) => distinct(points.map(({ point }) => point[axis]));
  const numeric = (axis) => valuesOf(axis).every((value) => typeof value === "number");
  const rank = (axis) => (numeric(axis) && valuesOf(axis).length > 1 ? points.length : 0) + valuesOf(axis).length;
  const along = axes.reduce((best, axis) => (rank(axis) > rank(best) ? axis : best));
  const ticks = numeric(along) ? valuesOf(along).sort((a, b) => a - b) : valuesOf(along);
  const placeOf = ({ point }) => (numeric(along) ? point[along] : ticks.indexOf(point[along]));
  const curves = new Map();
  for (const entry of [...points].sort((a, b) => placeOf(a) - placeOf(b))) {
    const name = label(axes.filter((a) => a !== along).map((a) => `${a}=${entry.point[a]}`).join(", ") || "peak");
    if (!curves.has(name)) curves.set(name, []);
    curves.get(name).push(entry);
  }
  const top = highest(points.flatMap(({ peak, estimate }) => [peak, estimate]));
  const traces = [...curves].slice(0, MOST_CURVES).flatMap(([name, entries], index) => {
    const [x, tint] = [entries.map(placeOf), seriesColor(index)];
    return [
      {
        name, legendgroup: name, x, y: entries.map((entry) => (entry.out_of_memory ? null : entry.peak)),
        mode: numeric(along) ? "lines+markers" : "markers", line: { color: tint, width: 2 }, marker: { size: 7 },
      },
      entries.some((entry) => entry.estimate !== null) && {
        name: curves.size > 1 ? `${name}, estimate` : "estimate", legendgroup: name, x,
        y: entries.map((entry) => entry.estimate), mode: "lines+markers",
        line: { color: curves.size > 1 ? tint : color("violet"), width: 1.5, dash: "dot" }, marker: { size: 4 },
      },
    ].filter(Boolean);
  });
  const ranOut = points.filter((entry) => entry.out_of_memory);
  if (ranOut.length) {
    // Their true peaks are unknown, so they stand above the rest.
    traces.push({
      name: "out of memory", mode: "markers", x: ranOut.map(placeOf), y: ranOut.map(() => 1.1 * top),
      hovertext: ranOut.map((entry) => `${label(entry.phase)}: out of memory`),
      marker: { color: color("red"), symbol: "x", size: 10 },
    });
  }
  const xaxis = { title: { text: label(along) }, exponentformat: "none" };
  if (!numeric(along)) Object.assign(xaxis, { tickvals: ticks.map((_, i) => i), ticktext: ticks.map(label) });
  return { traces, layout: { xaxis }, top };
}
