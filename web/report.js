// Draws one stored Benchmark result. A comparison of speed-ups has the same header and footer.

import { button, copy } from "./buttons.js";
import { bars, stepPlot } from "./charts.js";
import { html } from "./dom.js";
import { csv, markdown } from "./exports.js";
import { comparison } from "./pictures.js";

const VERSION = 1;

export const hint = (text) => html("p", { class: "quickstep-hint" }, text);

export function table([heading, ...rows]) {
  const row = (cells, tag) => html("tr", {}, cells.map((text) => html(tag, {}, text)));
  return html("table", {}, html("thead", {}, row(heading, "th")), html("tbody", {}, rows.map((each) => row(each, "td"))));
}

function download(text, { format, created }) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  html("a", { href, download: `${format === "quickstep-benchmark" ? "benchmark" : "comparison"}_${String(created).replace(/\D/g, "")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return "Downloaded";
}

export const header = (summary) =>
  html(
    "header",
    { "data-outcome": summary.outcome },
    html("p", { class: "quickstep-verdict" }, html("strong", {}, summary.headline), " ", summary.rest),
    html("p", { class: "quickstep-job" }, summary.job),
  );

export const notes = (summary) => summary.notes.length > 0 && html("ul", {}, summary.notes.map((note) => html("li", {}, note)));

/** The export buttons, and `details` folded away. */
export const footer = ({ report, summary, csv: rows }, ...details) =>
  html(
    "footer",
    {},
    html(
      "div",
      { class: "quickstep-buttons" },
      button("Copy Markdown", () => copy(markdown(summary))),
      button("Download CSV", () => download(csv(rows), report)),
    ),
    html("details", {}, html("summary", {}, "Details"), details),
  );

function parts({ report, summary, csv: rows, frames, saved_as }) {
  const sides = ["baseline", "model"].map((name) => ({ name, label: summary.labels[name] })).filter((side) => side.label);
  const series = sides.map(({ name }) => report.results[0][name].each_step_ms);
  const slider = comparison(frames, sides);
  const likeness = summary.likeness && html("p", { class: "quickstep-likeness" }, summary.likeness);
  const charts = [summary.bars.map((chart) => bars(chart, sides)), stepPlot(series, sides)];
  return [
    header(summary),
    html(
      "div",
      { class: "quickstep-columns" },
      html("div", { class: "quickstep-charts" }, charts, !slider && likeness),
      slider && html("figure", {}, slider, likeness),
    ),
    summary.sweep && html("div", { class: "quickstep-sweep" }, table(summary.sweep)),
    notes(summary),
    footer(
      { report, summary, csv: rows },
      summary.tables.map(table),
      saved_as && hint(`Saved in the output folder as ${saved_as}.json and .csv`),
    ),
  ];
}

/** Earlier releases keep the first frame's pictures beside `frames`, and the first release has no `frames`. */
function inTodaysForm({ pictures, frames = [], ...rest }) {
  if (!pictures?.length) return { ...rest, frames };
  return { ...rest, frames: [{ ...frames[0], pictures }, ...frames.slice(1)] };
}

export const benchmarkParts = (result) => parts(inTodaysForm(result));

/** A result comes from a workflow file, so it may be anything. */
export function drawResult(result, partsOf) {
  if (result?.report?.version > VERSION) return hint("This result is from a newer Quickstep. Run to measure again.");
  try {
    return html("div", { class: "quickstep-result" }, partsOf(result));
  } catch {
    return hint("The result stored in this workflow cannot be read. Run to measure again.");
  }
}
