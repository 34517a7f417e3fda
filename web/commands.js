// The menu's commands, and those of them that add the Compile nodes to a workflow and remove them.

import { app } from "../../scripts/app.js";
import { asOneStep, tell } from "./editing.js";
import { allPlaces, BYPASSED, downstream, hasMode, idOf, isUsed, linksFrom, readersBy } from "./graph.js";
import { SETTINGS_NODE } from "./input_errors.js";
import { insertAll, takeOut } from "./rewiring.js";
import { ask } from "./server.js";
import { attachComparison } from "./setups.js";
import { activeTab } from "./tabs.js";

const COMPILE_NODE = /^QuickstepCompile(UNet|VAE|CLIP|ControlNet|UpscaleModel)$/;

const isOurs = (node) => Boolean(node.comfyClass?.startsWith("Quickstep"));

/** The links that get the Compile node. One that leads to a `spared` input stays, and so does one to an unused node of ours. */
function linksToSpeedUp(place, slot, spared) {
  const passes = (reader) => reader.node.isVirtualNode || hasMode(reader, BYPASSED);
  const beyond = (reader) => (passes(reader) ? reader.node.outputs.flatMap((_, next) => downstream(reader, next, passes)) : []);
  const isSpared = (reader) => spared.some(([id, name]) => id === idOf(reader) && name === reader.input?.name);
  return linksFrom(place.node, slot).filter((link) => {
    const first = readersBy(place, link);
    const isIdle = first.length && first.every((reader) => COMPILE_NODE.test(reader.node.type) && !isUsed(reader));
    return !isIdle && !first.flatMap((reader) => [reader, ...beyond(reader)]).some(isSpared);
  });
}

/** The server decides, on the prompt that the workflow resolves to. A loader in a subgraph may be in it several times. */
async function speedUp() {
  const tab = activeTab();
  const { additions, has_a_diffusion_model } = await ask("additions", { prompt: (await app.graphToPrompt()).output });
  if (tab !== activeTab()) return;
  const places = new Map(allPlaces().map((place) => [idOf(place), place]));
  const chosen = [];
  for (const { loader, slot, kind, spared } of additions) {
    const place = places.get(loader);
    const links = place ? linksToSpeedUp(place, slot, spared) : [];
    const isNew = !chosen.some((each) => each.source === place?.node && each.links[0].origin_slot === slot);
    if (links.length && isNew) chosen.push({ node: LiteGraph.createNode(kind), source: place.node, links });
  }
  if (!chosen.length && !has_a_diffusion_model) {
    return tell("info", "These models cannot be sped up", "Quickstep needs a model from ComfyUI's own loaders, or one like them.");
  }
  if (!chosen.length) return tell("info", "Nothing to add", "Each model here that could gain already has a compile node.");
  asOneStep(() => insertAll(chosen));
  tell("success", "Quickstep added", `${chosen.map(({ node }) => node.title).join(", ")}. Run the workflow to see the gain.`);
}

/** OneDiff's Replace All puts a string primitive between the settings and a Compile node. */
function removeIdleSettings(place) {
  const passing = downstream(place, 0, () => true).map(({ node }) => node);
  if (!passing.every((node) => node.type === "PrimitiveString")) return;
  for (const node of [place.node, ...passing]) node.graph?.remove(node);
}

function removeCompileNodes() {
  const places = allPlaces();
  const compiles = [...new Set(places.map(({ node }) => node))].filter((node) => COMPILE_NODE.test(node.type));
  asOneStep(() => {
    for (const node of compiles) takeOut(node, places);
    places.filter(({ node }) => node.type === SETTINGS_NODE).forEach(removeIdleSettings);
  });
  const left = new Set(allPlaces().filter(({ node }) => isOurs(node)).map(({ node }) => node.title));
  const summary = `Removed ${compiles.length} Compile node${compiles.length === 1 ? "" : "s"}`;
  if (left.size) tell("warn", summary, `These still need Quickstep: ${[...left].join(", ")}.`);
  else tell("success", summary, "This workflow does not need Quickstep.");
}

export const commands = [
  { id: "Quickstep.SpeedUp", label: "Speed up this workflow", icon: "pi pi-bolt", function: speedUp },
  { id: "Quickstep.Compare", label: "Compare speed-ups for this sampler", icon: "pi pi-chart-scatter", function: attachComparison },
  { id: "Quickstep.Remove", label: "Remove the Compile nodes", icon: "pi pi-minus-circle", function: removeCompileNodes },
];
