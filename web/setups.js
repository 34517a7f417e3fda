// Attaches Compare Speed-ups to a sampler, and puts a set-up that it has measured into the graph.

import { app } from "../../scripts/app.js";
import { asOneStep, tell } from "./editing.js";
import { allPlaces, isOn, isUsed, linksFrom, linkTo, MUTED } from "./graph.js";
import { freePlace, insertChain, join, takeOut } from "./rewiring.js";

const COMPARE = "QuickstepCompareSpeedups";
const COMPILE = "QuickstepCompileUNet";
const FOR_SAMPLER = { KSampler: COMPARE, KSamplerAdvanced: COMPARE, SamplerCustomAdvanced: `${COMPARE}Advanced` };
const OTHER_NAMES = { seed: "noise_seed" };
const PLACED = "quickstep_from_a_comparison";
const ROOM = [620, 900];

export const isComparison = (node) => Boolean(node.comfyClass?.startsWith(COMPARE));

const linkAt = (node, name) => linkTo(node, node.findInputSlot(name));
const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);
const sourceOf = (node, name) => node.graph.getNodeById(linkAt(node, name)?.origin_id);

/** The selected sampler, or else the first that a job would run. */
function samplerPlace() {
  const places = allPlaces().filter((place) => place.node.type in FOR_SAMPLER && isOn(place));
  const inOrder = places.filter(isUsed).sort((a, b) => a.node.order - b.node.order);
  return places.find(({ node }) => node.selected) ?? inOrder[0] ?? places[0];
}

/** The link that brings the VAE to the node which decodes the sampler's latent. */
function vaeLinkFor(sampler) {
  const readers = linksFrom(sampler, 0).map((link) => sampler.graph.getNodeById(link.target_id));
  const decoders = [...readers, ...sampler.graph.nodes].filter((node) => /^VAEDecode(Tiled)?$/.test(node?.type));
  return decoders.map((node) => linkAt(node, "vae")).find(Boolean);
}

export function attachComparison() {
  const place = samplerPlace();
  if (!place) return tell("info", "There is no sampler to compare", "This needs a KSampler or a SamplerCustomAdvanced.");
  const sampler = place.node;
  const node = LiteGraph.createNode(FOR_SAMPLER[sampler.type]);
  const theirs = (name) => (sampler.findInputSlot(name) < 0 && !widgetOf(sampler, name) ? OTHER_NAMES[name] : name);
  asOneStep(() => {
    node.pos = freePlace(ROOM, sampler);
    sampler.graph.add(node);
    for (const widget of node.widgets) widget.value = widgetOf(sampler, theirs(widget.name))?.value ?? widget.value;
    for (const control of widgetOf(node, "seed")?.linkedWidgets ?? []) control.value = "fixed";
    node.inputs.forEach(({ name }, slot) => {
      const link = name === "vae" ? vaeLinkFor(sampler) : linkAt(sampler, theirs(name));
      if (link) join(sampler.graph, link, { target_id: node.id, target_slot: slot }, { direct: true });
    });
  });
  if (app.canvas.graph !== sampler.graph) app.canvas.setGraph(sampler.graph);
  app.canvas.centerOnNode(node);
  tell("success", `${node.title} added`, "Run the workflow. The comparison takes at most the minutes that the node shows.");
}

/** The links that bring the compared model to the nodes that sample with it. */
function linksToSamplers(comparison) {
  const guider = sourceOf(comparison, "guider");
  const link = linkAt(guider ?? comparison, "model");
  if (!link || guider) return link ? [link] : [];
  const { graph } = comparison;
  const isSibling = (each) => each.origin_id === link.origin_id && each.origin_slot === link.origin_slot;
  const measures = (each) => /^Quickstep(Benchmark|Compare)/.test(graph.getNodeById(each.target_id)?.type);
  return [...graph.links.values()].filter((each) => isSibling(each) && !measures(each));
}

function isCompiled(graph, link) {
  const node = graph.getNodeById(link?.origin_id);
  return Boolean(node) && ((node.type === COMPILE && !node.mode) || isCompiled(graph, linkAt(node, "model")));
}

/** A stored result may name anything, so only a node that takes a model and returns one is made. */
function nodeFor({ type, widgets }) {
  const node = LiteGraph.registered_node_types[type] && LiteGraph.createNode(type);
  if (node?.inputs[0]?.type !== "MODEL" || node.outputs[0]?.type !== "MODEL") return null;
  for (const [name, value] of Object.entries(widgets)) if (widgetOf(node, name)) widgetOf(node, name).value = value;
  return node;
}

/** Takes the place of the set-up that this comparison put in before. Returns what the button then says. */
export function useSetup(comparison, described) {
  const { graph } = comparison;
  const nodes = described.map(nodeFor);
  if (nodes.includes(null)) return "A node is missing";
  if (!linksToSamplers(comparison).length) return "No sampler";
  asOneStep(() => {
    for (const old of graph.nodes.filter((node) => node.properties[PLACED] === `${comparison.id}`)) takeOut(old, allPlaces());
    const links = linksToSamplers(comparison);
    const chain = nodes.filter((node) => node.type !== COMPILE || !isCompiled(graph, links[0]));
    for (const node of chain) node.properties[PLACED] = `${comparison.id}`;
    insertChain(chain, links, comparison);
    comparison.mode = MUTED; // Else every job would compare again.
  });
  return "Done";
}
