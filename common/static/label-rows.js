// How the labelling page draws a row: its texts, picture, numbers or plots.
"use strict";

const quiet = (text) => el("span", { class: "quiet" }, text);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function rowContent(row) {
  if (row.image) return [el("img", { src: row.image, alt: "The row's picture" })];
  if (row.texts) {
    const long = row.texts.reduce((sum, [, text]) => sum + text.length, 0) > 280;
    return row.texts.map(([name, text]) =>
      el("p", { class: long ? "text long" : "text" }, row.texts.length > 1 && quiet(name), text));
  }
  const values = row.values.map(([name, value]) => el("span", {}, quiet(name), el("b", {}, value || "missing")));
  return [
    row.plots.length > 0 && el("span", { class: "plots" }, row.plots.map(plot)),
    values.length > 0 && el("span", { class: "values" }, values),
  ].filter(Boolean);
}

function plot({ name, points, low, high }) {
  const height = (value) => (high > low ? 96 - (92 * (value - low)) / (high - low) : 50).toFixed(1);
  const step = (value, at) =>
    value === null ? "" : `${at && points[at - 1] !== null ? "L" : "M"}${at} ${height(value)}h0`;
  const short = (value) => String(Number(value.toPrecision(3)));
  const range = `${short(low)} to ${short(high)}`;
  const frame = { viewBox: `0 0 ${points.length - 1} 100`, preserveAspectRatio: "none", role: "img" };
  return el("span", { class: "plot" },
    el("span", { class: "quiet" }, el("b", {}, name), range),
    svg("svg", { ...frame, "aria-label": `${name}, on a scale of ${range}` }, svg("path", { d: points.map(step).join("") })));
}

// Rows in brief, each a button that opens it.
function rowList(rows, open) {
  const item = (row) => {
    const text = row.texts && el("span", { class: "text" }, row.texts.map(([, each]) => each).join(" · "));
    const tag = row.label && (row.suggested ? `${row.label} → ${row.suggested}?` : row.label);
    return el("button", { class: "item", onclick: () => open(row) },
      el("span", {}, text || rowContent(row)), tag && el("span", { class: "tag" }, tag));
  };
  return el("div", { class: rows[0]?.image ? "items pictures" : "items" }, rows.map(item));
}
