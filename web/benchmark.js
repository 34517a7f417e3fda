// The panel of the Benchmark and Compare Speed-ups nodes. Its result lives in a node property, so it is saved with the workflow.

import { app } from "../../scripts/app.js";
import { comparisonParts } from "./comparison.js";
import { html } from "./dom.js";
import { allPlaces, idOf, MUTED } from "./graph.js";
import { inputErrors } from "./input_errors.js";
import { onChange, tabState } from "./jobs.js";
import { benchmarkParts, drawResult, hint } from "./report.js";
import { ask } from "./server.js";
import { isComparison } from "./setups.js";
import { activeTab, amend, isLoading } from "./tabs.js";
import { addPanel } from "./widget.js";

const KEY = "quickstep_benchmark";
const WIDTH = 620;
const EMPTY_HEIGHT = 48;
const panels = new WeakMap();

export const isBenchmark = (node) => /^Quickstep(Benchmark|CompareSpeedups)/.test(node.comfyClass);

function draw(node) {
  const result = node.properties[KEY];
  const empty = "Run the workflow to measure. The result appears here.";
  const partsOf = isComparison(node) ? (each) => comparisonParts(each, node) : benchmarkParts;
  panels.get(node).body.replaceChildren(result ? drawResult(result, partsOf) : hint(empty));
}

function store(node, result) {
  node.properties[KEY] = result;
  draw(node);
  amend(node, (saved) => (saved.properties = { ...saved.properties, [KEY]: result }), { always: true });
  // With "Run (On Change)", announcing the result as a change would measure for ever.
  if (app.extensionManager.queueSettings?.mode !== "change") activeTab().changeTracker.updateModified();
}

/** The tone and the text of the line above the result. */
function noticeFor(places, state) {
  const result = places[0].node.properties[KEY];
  const [errors, phase] = [places.flatMap(inputErrors), places.map((place) => state.phases[idOf(place)]).find(Boolean)];
  if (errors.length) return ["error", errors.join(" ")];
  if (phase) return state.isOffline ? ["idle", "No connection to ComfyUI"] : ["working", `Measuring ${phase}`];
  const isMuted = isComparison(places[0].node) && places[0].node.mode === MUTED; // As after Use this.
  if (result && isMuted) return ["idle", "Muted, so that jobs do not compare again"];
  if (result && state.isOutdated(result.job)) return ["outdated", "Outdated: the workflow has changed since this result"];
  if (!result || (result.job && result.job === state.started.at(-1))) return ["idle", ""];
  const date = new Date(result.report?.created);
  return ["idle", `From an earlier job${isNaN(date) ? "" : `, ${date.toLocaleString()}`}`];
}

/** The node's result from the latest of the workflow's jobs that has one, unless the node holds that or a later one. */
async function newResultFor(places, jobs) {
  const held = places[0].node.properties[KEY];
  for (const job of jobs.slice(jobs.indexOf(held?.job) + 1).reverse()) {
    const results = await ask("results", { job });
    const result = places.map((place) => results[idOf(place)]).find(Boolean);
    if (result) return result;
  }
  return null;
}

async function drawAll() {
  const [tab, jobs] = [activeTab(), tabState().with_results];
  const everywhere = allPlaces().filter(({ node }) => panels.has(node));
  for (const node of new Set(everywhere.map((place) => place.node))) {
    const places = everywhere.filter((place) => place.node === node);
    const result = await newResultFor(places, jobs);
    if (tab !== activeTab() || isLoading()) return;
    if (result && result.job !== node.properties[KEY]?.job) store(node, result);
    const [tone, text] = noticeFor(places, tabState());
    const { notice } = panels.get(node);
    notice.hidden = !text;
    notice.dataset.tone = tone;
    notice.lastChild.textContent = text;
  }
}

export function addBenchmarkPanel(node) {
  const parts = [html("span", { class: "quickstep-dot" }), html("span")];
  const notice = html("div", { class: "quickstep-notice", role: "status", hidden: "" }, parts);
  const body = html("div", { class: "quickstep-body" });
  addPanel(node, "quickstep-benchmark", EMPTY_HEIGHT).append(notice, body);
  panels.set(node, { notice, body });
  node.setSize([WIDTH, node.computeSize()[1]]);
  draw(node);
  const { onConfigure } = node;
  node.onConfigure = function (...args) {
    draw(this);
    return onConfigure?.apply(this, args);
  };
}

export const followBenchmarks = () => onChange(drawAll);
