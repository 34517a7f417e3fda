// The commands that add the Compile nodes to a workflow, and remove them.

import { app } from "../../scripts/app.js";
import { isBenchmark } from "./benchmark.js";
import { allPlaces, downstream, isOn, linksFrom } from "./graph.js";
import { redraw } from "./jobs.js";
import { insert, takeOut } from "./rewiring.js";
import { ask } from "./server.js";
import { activeTab } from "./tabs.js";

const COMPILE_NODES = {
  MODEL: "QuickstepCompileUNet",
  VAE: "QuickstepCompileVAE",
  CLIP: "QuickstepCompileCLIP",
  CONTROL_NET: "QuickstepCompileControlNet",
  UPSCALE_MODEL: "QuickstepCompileUpscaleModel",
};
const SETTINGS_NODE = "QuickstepOneDiffSettings";

const isOurs = (node) => Boolean(node.comfyClass?.startsWith("Quickstep"));

const tell = (severity, summary, detail) => app.extensionManager.toast.add({ severity, summary, detail, life: 8000 });

function asOneStep(change) {
  const tracker = activeTab().changeTracker;
  (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
  app.canvas.emitBeforeChange();
  try {
    change();
    // Else the next job would renumber the nodes, which the frontend takes for a step of its own.
    for (const graph of new Set(allPlaces().map(({ node }) => node.graph))) graph.updateExecutionOrder();
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
    redraw();
  }
}

/** A Benchmark's baseline is meant to stay as it is. */
function linksToSpeedUp(node, slot) {
  return linksFrom(node, slot).filter((link) => {
    const target = node.graph.getNodeById(link.target_id);
    return !(target && isBenchmark(target) && target.inputs[link.target_slot].name === "baseline");
  });
}

/** The outputs that make a model of their own, which is in use and not compiled. Each is `{ node, slot, type }`. */
function loadedModels() {
  const places = allPlaces().filter(isOn);
  const loaders = new Set(places.map(({ node }) => node).filter((node) => !node.subgraph && !node.isVirtualNode && !isOurs(node)));
  const outputs = [...loaders].flatMap((node) => (node.outputs ?? []).map(({ type }, slot) => ({ node, slot, type })));
  return outputs.filter(({ node, slot, type }) => {
    if (!Object.hasOwn(COMPILE_NODES, type) || node.inputs?.some((input) => input.type === type)) return false;
    const passes = (reader, output) => reader.node.isVirtualNode || [type, "*"].includes(output.type);
    const later = places.filter((place) => place.node === node).flatMap((place) => downstream(place, slot, passes));
    const isCompiled = later.some((reader) => reader.node.type === COMPILE_NODES[type] || /TorchCompile/i.test(reader.node.type));
    return linksToSpeedUp(node, slot).length && !isCompiled;
  });
}

/** Any diffusion model may gain, and most upscale models. The other parts' files tell whether they are of a kind that does. */
async function gains({ node, type }) {
  if (type === "MODEL" || type === "UPSCALE_MODEL") return true;
  if (/audio/i.test(node.type)) return false; // It may read the same file as the video's VAE.
  const names = (node.widgets ?? []).map(({ value }) => value).filter((value) => typeof value === "string");
  return (await ask("parts-that-gain", { names })).includes(type);
}

async function speedUp() {
  const [tab, asked] = [activeTab(), loadedModels()];
  const answers = await Promise.all(asked.map(gains));
  if (tab !== activeTab()) return;
  const isChosen = ({ node, slot }) => asked.some((each, index) => answers[index] && each.node === node && each.slot === slot);
  const chosen = loadedModels().filter(isChosen); // The workflow may have changed meanwhile.
  if (!chosen.length) return tell("info", "Nothing to add", "No loader here lacks a Compile node that could help it.");
  const nodes = chosen.map(({ type }) => LiteGraph.createNode(COMPILE_NODES[type]));
  asOneStep(() => chosen.forEach(({ node, slot }, index) => insert(nodes[index], node, linksToSpeedUp(node, slot))));
  tell("success", "Quickstep added", `${nodes.map(({ title }) => title).join(", ")}. Run the workflow to see the gain.`);
}

function removeCompileNodes() {
  const places = allPlaces();
  const all = [...new Set(places.map(({ node }) => node))];
  const compiles = all.filter((node) => Object.values(COMPILE_NODES).includes(node.type));
  asOneStep(() => {
    for (const node of compiles) takeOut(node, places);
    for (const node of all) if (node.type === SETTINGS_NODE && !linksFrom(node, 0).length) node.graph.remove(node);
  });
  const left = new Set(allPlaces().filter(({ node }) => isOurs(node)).map(({ node }) => node.title));
  const summary = `Removed ${compiles.length} Compile node${compiles.length === 1 ? "" : "s"}`;
  if (left.size) tell("warn", summary, `These still need Quickstep: ${[...left].join(", ")}.`);
  else tell("success", summary, "This workflow does not need Quickstep.");
}

export const commands = [
  { id: "Quickstep.SpeedUp", label: "Speed up this workflow", icon: "pi pi-bolt", function: speedUp },
  { id: "Quickstep.Remove", label: "Remove the Compile nodes", icon: "pi pi-minus-circle", function: removeCompileNodes },
];
