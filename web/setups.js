// Attaches Compare Speed-ups to a sampler, and puts a set-up that it has measured into the graph.

import { app } from "../../scripts/app.js";
import { asOneStep, tell } from "./editing.js";
import { allPlaces, isOn, isUsed, linksFrom, linkTo, MUTED, origin } from "./graph.js";
import { freePlace, insertChain, join, takeOut } from "./rewiring.js";

const COMPARE = "QuickstepCompareSpeedups";
const COMPILE = "QuickstepCompileUNet";
const FOR_SAMPLER = { KSampler: COMPARE, KSamplerAdvanced: COMPARE, SamplerCustomAdvanced: `${COMPARE}Advanced` };
const OTHER_NAMES = { seed: "noise_seed" };
const PLACED = "quickstep_from_a_comparison";
const SAMPLER = "quickstep_sampler";
const ROOM = [620, 900];
const OUT_OF_REACH = "Use this needs the sampler or its guider in the same graph, reading the same model. Add the nodes by hand.";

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

function wiredLike(sampler) {
  const node = LiteGraph.createNode(FOR_SAMPLER[sampler.type]);
  const theirs = (name) => (sampler.findInputSlot(name) < 0 && !widgetOf(sampler, name) ? OTHER_NAMES[name] : name);
  node.pos = freePlace(ROOM, sampler);
  node.properties[SAMPLER] = `${sampler.id}`;
  sampler.graph.add(node);
  for (const widget of node.widgets) widget.value = widgetOf(sampler, theirs(widget.name))?.value ?? widget.value;
  for (const control of widgetOf(node, "seed")?.linkedWidgets ?? []) control.value = "fixed";
  node.inputs.forEach(({ name }, slot) => {
    const link = name === "vae" ? vaeLinkFor(sampler) : linkAt(sampler, theirs(name));
    if (link) join(sampler.graph, link, { target_id: node.id, target_slot: slot }, { direct: true });
  });
  return node;
}

/** A sampler that has a comparison keeps it, since a new one would take the set-up in use for plain ComfyUI. */
export function attachComparison() {
  const sampler = samplerPlace()?.node;
  if (!sampler) return tell("info", "There is no sampler to compare", "This needs a KSampler or a SamplerCustomAdvanced.");
  let node = sampler.graph.nodes.find((each) => isComparison(each) && each.properties[SAMPLER] === `${sampler.id}`);
  asOneStep(() => {
    node ??= wiredLike(sampler);
    node.mode = 0;
  });
  if (app.canvas.graph !== sampler.graph) app.canvas.setGraph(sampler.graph);
  app.canvas.centerOnNode(node);
  const warnings = [!linkAt(node, "vae") && "Connect a VAE to see pictures.", !linksToSamplers(node).length && OUT_OF_REACH];
  const detail = [`It measures ${sampler.title}. Set its minutes, and run the workflow.`, ...warnings.filter(Boolean)];
  tell(detail.length > 1 ? "warn" : "success", `${node.title} is ready`, detail.join(" "));
}

/** The links that bring the compared model to its guider, or to its sampler by way of the nodes that Use this has put in. */
function linksToSamplers(comparison) {
  const { graph } = comparison;
  const guider = sourceOf(comparison, "guider");
  const link = linkAt(guider ?? comparison, "model");
  if (!link || guider) return link ? [link] : [];
  const own = graph.getNodeById(comparison.properties[SAMPLER]);
  const samplers = own ? [own] : graph.nodes.filter((node) => node.type in FOR_SAMPLER);
  const isCompared = (each) => {
    const source = graph.getNodeById(each?.origin_id);
    if (isPlacedBy(comparison, source)) return isCompared(linkAt(source, "model"));
    return each?.origin_id === link.origin_id && each.origin_slot === link.origin_slot;
  };
  return samplers.map((node) => linkAt(node, "model")).filter(isCompared);
}

const isPlacedBy = (comparison, node) => node?.properties[PLACED] === `${comparison.id}`;

function isCompiled(place) {
  const { source } = place.node.findInputSlot("model") < 0 ? {} : origin(place, "model");
  return Boolean(source) && ((source.node.type === COMPILE && isOn(source)) || isCompiled(source));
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
  if (!linksToSamplers(comparison).length) {
    tell("warn", "This set-up cannot be put in", OUT_OF_REACH);
    return "Not possible";
  }
  let chain, keepsCompile;
  asOneStep(() => {
    for (const old of graph.nodes.filter((node) => isPlacedBy(comparison, node))) takeOut(old, allPlaces());
    const links = linksToSamplers(comparison);
    keepsCompile = isCompiled(allPlaces().find(({ node }) => node === graph.getNodeById(links[0].target_id)));
    chain = nodes.filter((node) => node.type !== COMPILE || !keepsCompile);
    for (const node of chain) node.properties[PLACED] = `${comparison.id}`;
    insertChain(chain, links, comparison);
    comparison.mode = MUTED; // Else every job would compare again.
  });
  const added = chain.length ? `Added ${chain.map((node) => node.title).join(", ")}.` : "No node was added.";
  tell("success", "The set-up is in the graph", `${added}${keepsCompile ? " Your own Compile UNet stays." : ""}`);
  return "Done";
}
