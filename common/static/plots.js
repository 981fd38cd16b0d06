// The dashboard's plots of a fleet's serving statistics, by day.
"use strict";

const DAY_S = 86400;
const PLOT = { width: 340, height: 132, left: 40, right: 334, top: 8, bottom: 112 };
const SOURCES = ["classified", "fed", "labelled"];
const MOST_CLASSES = 6;
const MOST_DOTS = 20;

const percent = (share) => `${+(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const number = new Intl.NumberFormat("en", { maximumFractionDigits: 2 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const DATE = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });
const dayText = (day) => DATE.format(1000 * DAY_S * day);

// A series is {name, colour, points: Map(day to value)}. A plot with nothing to show is left out.
function plotsOf(periods, publications) {
  const bySource = (key) =>
    SOURCES.map((source, colour) => {
      const points = new Map();
      for (const each of periods.filter((each) => each.source === source && each[key] !== null)) {
        // A day comes twice if a model was published in it.
        points.set(each.day, each[key] + (key === "count" ? (points.get(each.day) ?? 0) : 0));
      }
      return { name: source, colour, points };
    });
  const days = periods.map((each) => each.day);
  const frame = {
    first: Math.min(...days, Math.max(...days) - 6),
    last: Math.max(...days),
    drifted: [...new Set(periods.filter((each) => each.alert).map((each) => each.day))],
    switches: publications.map((each) => Math.floor(each.at / DAY_S)),
  };
  return [
    plot("Rows", bySource("count"), frame, number, compact),
    plot("Predicted classes", classSeries(periods), frame, percent),
    plot("Unfamiliar rows", bySource("unfamiliar"), frame, percent),
    plot("Shift of the features, in standard deviations", bySource("shift"), frame, number),
    plot("Mean confidence", bySource("confidence"), frame, percent),
    plot("Agreement with later labels", bySource("agreement"), frame, percent),
  ].filter(Boolean);
}

function classSeries(periods) {
  const source = periods.some((each) => each.source === "classified") ? "classified" : "fed";
  const own = periods.filter((each) => each.source === source).map((each) => [each.day, new Map(Object.entries(each.shares))]);
  const peaks = new Map();
  for (const [, shares] of own) for (const [name, share] of shares) peaks.set(name, Math.max(share, peaks.get(name) ?? 0));
  const names = [...peaks.keys()].sort((a, b) => peaks.get(b) - peaks.get(a)).slice(0, MOST_CLASSES).sort();
  return names.map((name, colour) => ({
    name,
    colour,
    points: new Map(own.filter(([, shares]) => shares.has(name)).map(([day, shares]) => [day, shares.get(name)])),
  }));
}

function plot(title, allSeries, { first, last, drifted, switches }, text, tickText = text) {
  const series = allSeries.filter((each) => each.points.size);
  if (!series.length) return null;
  const top = roundAbove(Math.max(...series.flatMap((each) => [...each.points.values()])));
  const step = (PLOT.right - PLOT.left) / (last - first + 1);
  const x = (day) => +(PLOT.left + step * (day - first + 0.5)).toFixed(1);
  const y = (value) => +(PLOT.bottom - ((PLOT.bottom - PLOT.top) * value) / top).toFixed(1);
  const column = (day) => ({ x: x(day) - step / 2, width: step, y: PLOT.top, height: PLOT.bottom - PLOT.top });
  const reading = (day) =>
    [dayText(day), ...series.filter((each) => each.points.has(day)).map((each) => `${each.name}: ${text(each.points.get(day))}`)].join("\n");
  const line = ({ colour, points }) => {
    const placed = [...points].sort((a, b) => a[0] - b[0]).map(([day, value]) => [x(day), y(value)]);
    const dots = placed.slice(placed.length > MOST_DOTS ? -1 : 0).map(([cx, cy]) => svg("circle", { cx, cy, r: 2.2 }));
    return svg("g", { class: `c${colour}` }, svg("path", { d: `M${placed.join("L")}` }), dots);
  };
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `${title}. ${reading(last)}` },
    drifted.map((day) => svg("rect", { class: "drift", "shape-rendering": "crispEdges", ...column(day) })),
    [0, top / 2, top].flatMap((value) => [
      svg("line", { class: "rule", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 5, y: y(value) + 4, "text-anchor": "end" }, tickText(value)),
    ]),
    switches
      .filter((day) => day >= first && day <= last)
      .map((day) => svg("line", { class: "switch", x1: x(day), x2: x(day), y1: PLOT.top, y2: PLOT.bottom })),
    svg("text", { x: PLOT.left, y: PLOT.height - 5 }, dayText(first)),
    svg("text", { x: x((first + last) / 2), y: PLOT.height - 5, "text-anchor": "middle" }, dayText(Math.round((first + last) / 2))),
    svg("text", { x: PLOT.right, y: PLOT.height - 5, "text-anchor": "end" }, dayText(last)),
    series.map(line),
    [...new Set(series.flatMap((each) => [...each.points.keys()]))].map((day) =>
      svg("rect", { class: "reading", ...column(day) }, svg("title", {}, reading(day))),
    ),
  );
  const legend = series.map((each) => el("span", {}, el("i", { class: `c${each.colour}` }), each.name));
  return el("figure", {}, el("h3", {}, title), picture, el("div", { class: "legend" }, legend));
}

// A round number whose half is round too.
function roundAbove(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 2, 3, 4, 6, 8, 10].find((size) => size * power >= value - 1e-9);
}
