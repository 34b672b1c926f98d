// The page of `pytest-gpumem log`: a list of baselines, and the open one over the commits.

const MOST_LISTED = 200;
const MOST_TICKS = 8;
const [commits, baselines] = ["commits", "data"].map((id) => JSON.parse(document.getElementById(id).textContent));
const [search, count, list, detail] = ["search", "count", "tests", "detail"].map((id) => document.getElementById(id));
const statusTag = (status, tag) => element(tag, { class: tag === "span" ? "tag" : "", "data-status": status }, status);
let open = baselines[0];

// A baseline holds until its next change, so each curve is a stair that runs on to the last commit.
function historyChart({ changes }, curves, show) {
  const [places, last] = [changes.map(([at]) => at), commits.length - 1];
  const traces = curves.slice(0, MOST_CURVES).map(({ name, values }, index) => ({
    name: label(name), mode: "lines+markers", x: [...places, last + 0.5], y: [...values, values.at(-1)],
    line: { color: seriesColor(index), width: 2, shape: "hv" },
    marker: { size: [...places.map(() => (places.length > 100 ? 3 : 7)), 0] },
    hovertext: values.map((value, i) => label(`${name}: ${show(value)} since ${commits[places[i]].join(" ")}`)),
  }));
  // A stair with no next step would stop at its last change, and not at the commit that removed it.
  for (const trace of traces) {
    for (let i = trace.y.length - 1; i > 0; i--) {
      if (trace.y[i] !== null || trace.y[i - 1] === null) continue;
      for (const [items, item] of [[trace.x, trace.x[i]], [trace.y, trace.y[i - 1]], [trace.marker.size, 0], [trace.hovertext, ""]]) {
        items.splice(i, 0, item);
      }
    }
  }
  const stride = Math.ceil(commits.length / MOST_TICKS);
  const tickvals = commits.map((_, at) => at).filter((at) => (last - at) % stride === 0);
  const ticktext = tickvals.map((at) => `${commits[at][0]}<br>${commits[at][1]}`);
  const xaxis = { tickvals, ticktext, tickangle: 0, range: [-0.5, last + 0.5] };
  return { traces, layout: { xaxis }, top: highest(curves.flatMap(({ values }) => values)), isSize: show === size };
}

function showBaseline() {
  for (const node of detail.querySelectorAll(".chart")) Plotly.purge(node);
  const charts = [];
  const chart = (title, curves, show) => {
    const node = element("div", { class: "chart" });
    charts.push([node, historyChart(open, curves, show)]);
    return [title, node];
  };
  const sizes = open.curves.filter((curve) => !curve.is_capacity);
  fill(detail, [
    element("h2", {}, open.title),
    element("p", { class: "tags" }, element("span", { class: "tag" }, open.place)),
    chart(heading("Memory", "on the busiest card"), sizes, size),
    open.curves.filter((curve) => curve.is_capacity).map(
      (curve) => chart(heading(curve.name, "higher is better"), [curve], (number) => grouped(number ?? 0)),
    ),
    heading("Changes", "newest first"),
    table(["Commit", "", "Change"], open.changes.toReversed().map(([at, status, lines]) => [
      [element("code", {}, commits[at][0]), ` ${commits[at][1]}`, element("small", {}, commits[at][2])],
      statusTag(status, "span"),
      lines.map((line) => element("div", {}, line)),
    ]), 3),
  ]);
  for (const [node, figure] of charts) draw(node, figure);
}

function showList() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = baselines.filter(({ title, place }) => words.every((word) => `${title} ${place}`.toLowerCase().includes(word)));
  const cut = matches.length > MOST_LISTED ? `; the ${MOST_LISTED} that changed last are listed` : "";
  count.textContent = `${grouped(matches.length)} of ${grouped(baselines.length)} baselines${cut}`;
  fill(list, matches.slice(0, MOST_LISTED).map((baseline) => {
    const button = element("button", { "aria-current": baseline === open, title: baseline.title },
      element("span", {},
        element("code", {}, baseline.title.split("::").slice(1).join("::") || baseline.title),
        baseline.peak !== null && element("span", { class: "number" }, sized(baseline.peak)),
      ),
      element("span", {}, element("small", {}, statusTag(baseline.status, "b"), ` · ${baseline.place}`)),
    );
    button.addEventListener("click", () => {
      open = baseline;
      for (const other of list.querySelectorAll("button")) other.setAttribute("aria-current", other === button);
      showBaseline();
    });
    return element("li", {}, button);
  }));
}

search.addEventListener("input", showList);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showBaseline);
showList();
showBaseline();
