// The paired bars and the plot of time per step. A side is { name, label }, and its name picks its colour.

import { html, svg } from "./dom.js";

const PLOT_SIZE = 100;

export const section = (title, aside, ...body) =>
  html("section", {}, html("h4", {}, title, aside && html("span", {}, aside)), body);

export function bars({ title, values, texts }, sides) {
  const longest = Math.max(...values);
  const rows = sides.map(({ name, label }, index) => {
    const bar = html("span", { class: "quickstep-bar", "data-side": name });
    bar.style.width = `${(100 * values[index]) / longest || 0}%`;
    return [html("span", {}, label), html("span", {}, bar), html("b", {}, texts[index])];
  });
  return section(title, null, html("div", { class: "quickstep-bars" }, rows));
}

/** A round number at or above `value`. */
function axisTop(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Number(([1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value) * unit).toPrecision(2));
}

/** `series` has each side's milliseconds from the second step on. A lone step makes no line. */
export function stepPlot(series, sides) {
  const count = Math.max(...series.map((times) => times.length));
  if (count < 2) return null;
  const top = axisTop(1.05 * Math.max(...series.flat()));
  const lines = sides.map(({ name, label }, index) => {
    const points = series[index].map((ms, step) => `${(PLOT_SIZE * step) / (count - 1)},${PLOT_SIZE * (1 - ms / top)}`);
    return svg("polyline", { points: points.join(" "), "data-side": name }, svg("title", {}, label));
  });
  const view = { viewBox: `0 0 ${PLOT_SIZE} ${PLOT_SIZE}`, preserveAspectRatio: "none" };
  const axis = (name, ...ends) => html("div", { class: name }, ends.map((end) => html("span", {}, end)));
  const plot = html(
    "div",
    { class: "quickstep-plot" },
    axis("quickstep-y", `${top} ms`, "0"),
    svg("svg", { ...view, role: "img", "aria-label": "Time of each step" }, lines),
  );
  return section("Time per step", `steps 2 to ${count + 1}`, plot);
}
