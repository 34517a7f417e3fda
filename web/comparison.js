// Draws one stored result of Compare Speed-ups: a chart of gain against change, and the chosen set-up's picture.

import { button } from "./buttons.js";
import { section } from "./charts.js";
import { html } from "./dom.js";
import { comparison } from "./pictures.js";
import { footer, header, hint, notes, table } from "./report.js";
import { useSetup } from "./setups.js";

const SIDES = [
  { name: "baseline", label: "Plain" },
  { name: "model", label: "This set-up" },
];

/**
 * Most gains and distances are small. So the vertical axis covers only the measured speeds, and the horizontal axis
 * shows the distance's square root. A set-up that is further off than another seed stands at the right end too.
 */
function chart(choices) {
  const speedups = choices.map(({ setup }) => setup.speedup);
  const [bottom, top] = [Math.floor(9.5 * Math.min(...speedups)) / 10, Math.ceil(10.5 * Math.max(...speedups)) / 10];
  const at = (element, distance, speedup) => {
    const height = (speedup - bottom) / (top - bottom);
    Object.assign(element.style, { left: `${100 * Math.sqrt(Math.min(1, distance))}%`, bottom: `${100 * height}%` });
    return element;
  };
  const onTheScale = choices.filter(({ setup }) => setup.distance !== null);
  const points = onTheScale.map(({ setup, point }) => at(point, setup.distance, setup.speedup));
  const lines = [at(html("span", { class: "quickstep-plain-line" }), 0, 1), html("span", { class: "quickstep-very-close" })];
  const ends = (name, ...texts) => html("div", { class: name }, texts.map((text) => html("span", {}, text)));
  const area = html("div", { class: "quickstep-points" }, lines, points);
  const axes = [ends("quickstep-y", `${top}×`, `${bottom}×`), area, html("span"), ends("quickstep-x", "Same picture", "Another seed")];
  return section("Speed against change", null, html("div", { class: "quickstep-plot quickstep-scatter" }, axes));
}

/** Plain's frames, each with the same frame of the set-up at `place`. */
function pictures(frames, place) {
  const paired = (frames[place] ?? []).map((frame, index) => ({
    label: frame.label,
    pictures: [frames[0][index].pictures[0], frame.pictures[0]],
  }));
  return comparison(paired, SIDES) ?? hint("This result has no pictures. They need a connected VAE.");
}

export function comparisonParts(result, node) {
  const { report, summary, frames } = result;
  if (!summary.tables.length) return [header(summary), notes(summary)];
  const [figures, ...others] = summary.tables;
  const list = table(figures);
  const chosen = html("figure", { class: "quickstep-chosen" });
  const measured = report.setups.map((setup, place) => ({ setup, place })).filter(({ setup }) => setup.seconds !== null);
  const choices = measured.map(({ setup, place }, index) => {
    const attributes = { type: "button", class: "quickstep-point", title: setup.name, "aria-label": setup.name };
    const point = html("button", { ...attributes, "data-outcome": setup.outcome }, index + 1);
    const row = list.tBodies[0].rows[index];
    row.cells[0].prepend(`${index + 1}. `);
    return { setup, place, point, row };
  });
  const wishes = Object.entries(report.marks).map(([wish, place]) => {
    const index = choices.findIndex((each) => each.place === place);
    const gain = html("b", {}, figures[index + 1][1]);
    return { place, element: html("button", { type: "button", title: choices[index].setup.name }, wish, " ", gain) };
  });
  const pressable = [...wishes, ...choices.flatMap(({ place, point, row }) => [point, row].map((element) => ({ place, element })))];

  function choose(place) {
    const setup = report.setups[place];
    for (const each of pressable) each.element.toggleAttribute("data-chosen", each.place === place);
    const use = button("Use this", () => useSetup(node, setup.nodes));
    chosen.replaceChildren(...[pictures(frames, place)].flat(), html("figcaption", {}, html("b", {}, setup.name), use));
  }

  for (const { place, element } of pressable) element.addEventListener("click", () => choose(place));
  choose(report.marks["Very close"]);
  const left = [chart(choices), html("div", { class: "quickstep-wishes" }, wishes.map(({ element }) => element))];
  return [
    header(summary),
    html("div", { class: "quickstep-columns" }, html("div", { class: "quickstep-charts" }, left), chosen),
    html("div", { class: "quickstep-sweep quickstep-setups" }, list),
    notes(summary),
    footer(result, others.map(table)),
  ];
}
