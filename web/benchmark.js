// The Benchmark node's panel. Its result lives in a node property, so it is saved with the workflow.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { html } from "./dom.js";
import { activeTab, Mailbox, onJobEnd } from "./owner.js";
import { drawResult, hint } from "./report.js";
import { addPanel } from "./widget.js";

const KEY = "quickstep_benchmark";
const WIDTH = 620;
const EMPTY_HEIGHT = 48;
const panels = new WeakMap();

function draw(node) {
  const result = node.properties[KEY];
  const empty = "Run the workflow to measure. The result appears here.";
  panels.get(node).body.replaceChildren(result ? drawResult(result) : hint(empty));
}

function store(node, result) {
  if (!panels.has(node)) return;
  node.properties[KEY] = result;
  draw(node);
  const tracker = activeTab().changeTracker;
  // With "Run (On Change)", announcing the result as a change would measure for ever.
  if (app.extensionManager.queueSettings?.mode === "change") {
    tracker.activeState = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  } else {
    (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
  }
}

function showPhase(node, text) {
  if (!panels.has(node)) return;
  const { phase } = panels.get(node);
  phase.hidden = !text;
  phase.lastChild.textContent = text ? `Measuring ${text}` : "";
}

export function addBenchmarkPanel(node) {
  const phase = html(
    "div",
    { class: "quickstep-phase", "data-tone": "working", role: "status", hidden: "" },
    html("span", { class: "quickstep-dot" }),
    html("span"),
  );
  const body = html("div", { class: "quickstep-body" });
  addPanel(node, "quickstep-benchmark", EMPTY_HEIGHT).append(phase, body);
  panels.set(node, { phase, body });
  node.setSize([WIDTH, node.computeSize()[1]]);
  draw(node);
  const { onConfigure } = node;
  node.onConfigure = function (...args) {
    draw(this);
    return onConfigure?.apply(this, args);
  };
}

export function followBenchmarks() {
  const results = new Mailbox(store, { once: true });
  const phases = new Mailbox(showPhase);
  let measuring = null;
  const stop = () => {
    if (measuring) phases.post(measuring, null);
    measuring = null;
  };

  api.addEventListener("quickstep.benchmark", ({ detail }) => {
    measuring = detail;
    phases.post(detail, detail.phase);
  });
  api.addEventListener("executed", ({ detail }) => {
    const shown = detail.output?.[KEY]?.at(-1);
    if (!shown) return;
    const { workflow_id, ...result } = shown;
    stop();
    results.post({ node: detail.display_node ?? detail.node, prompt_id: detail.prompt_id, workflow_id }, result);
  });
  onJobEnd(stop);
}
