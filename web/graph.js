// Walks a workflow through its subgraphs. A place is a `node` with its `parents`: the subgraph nodes that lead to it.

import { app } from "../../scripts/app.js";

export const MUTED = 2;
export const BYPASSED = 4;

/** As the server knows it, such as "12:5". */
export const idOf = ({ node, parents }) => [...parents, node].map(({ id }) => id).join(":");

export const hasMode = ({ node, parents }, mode) => [...parents, node].some((each) => each.mode === mode);

export const isOn = (place) => !hasMode(place, MUTED) && !hasMode(place, BYPASSED);

/** A node in a subgraph has a place for each use of that subgraph. */
export function allPlaces(graph = app.rootGraph, parents = []) {
  const within = (node) => (node.subgraph && !parents.includes(node) ? allPlaces(node.subgraph, [...parents, node]) : []);
  return graph.nodes.flatMap((node) => [{ node, parents }, ...within(node)]);
}

/** Older frontends also note a link on its input, and keep a saved link that no input refers to. */
function isConnected(graph, link) {
  const noted = Object.getOwnPropertyDescriptor(graph.getNodeById(link.target_id)?.inputs[link.target_slot] ?? {}, "link");
  return !noted || !("value" in noted) || noted.value === link.id;
}

// A slot's own `link` and `links` are deprecated, and a subgraph's node gives `getInputLink` another meaning.
function linksAt(end, node, slot) {
  const isAtSlot = (link) => `${link[`${end}_id`]}` === `${node.id}` && link[`${end}_slot`] === slot;
  return [...(node.graph?.links.values() ?? [])].filter((link) => isAtSlot(link) && isConnected(node.graph, link));
}

export const linksFrom = (node, slot) => linksAt("origin", node, slot);

export const linkTo = (node, slot) => linksAt("target", node, slot)[0];

/** Where an input comes from: a `value` that was typed, also into a subgraph's node or a primitive, or a `source` place. */
export function origin({ node, parents }, name) {
  const link = linkTo(node, node.inputs.findIndex((input) => input.name === name));
  if (!link) return { value: node.widgets?.find((widget) => widget.name === name)?.value };
  const source = node.graph.getNodeById(link.origin_id);
  if (!source) {
    const outer = { node: parents.at(-1), parents: parents.slice(0, -1) };
    return outer.node ? origin(outer, node.graph.inputs[link.origin_slot].name) : {};
  }
  const passedOn = source.type === "Reroute" ? source.inputs[0].name : /^Primitive/.test(source.type) ? "value" : undefined;
  return passedOn === undefined ? { source: { node: source, parents } } : origin({ node: source, parents }, passedOn);
}

/** Seeds, prompts and file names change from job to job, and leave the speed as it is. */
function bearsOnSpeed({ name, type, value, serialize, options, linkedWidgets }) {
  const isKept = serialize !== false && options?.serialize !== false && typeof value !== "object";
  const isPrompt = type === "customtext" && name !== "config";
  const changesItself = linkedWidgets?.some((control) => /^(randomize|increment|decrement)/.test(control.value));
  return isKept && !isPrompt && !changesItself && !/seed|filename_prefix|save_as/.test(name);
}

/** A short text that changes with the workflow's wiring and settings. */
export function graphSignature() {
  const [places, ends] = [allPlaces(), new Map()];
  for (const graph of new Set(places.map(({ node }) => node.graph))) {
    for (const { origin_id, origin_slot, target_id, target_slot } of graph.links.values()) {
      const [source, target] = [origin_id, target_id].map((id) => graph.getNodeById(id));
      for (const node of [source, target]) if (!ends.has(node)) ends.set(node, []);
      ends.get(target).push(`${target_slot} ${origin_id} ${origin_slot}`);
    }
  }
  const described = places.filter(({ node }) => ends.has(node)).map(({ node, parents }) => {
    const values = (node.widgets ?? []).filter(bearsOnSpeed).map(({ value }) => value);
    return JSON.stringify([idOf({ node, parents }), node.type, node.mode, ends.get(node).sort(), values]);
  });
  let hash = 0;
  for (const letter of described.sort().join()) hash = (Math.imul(hash, 31) + letter.codePointAt(0)) | 0;
  return `${described.length} ${hash}`;
}

/** The places that read by way of one of the node's links, each with its `input`. */
export const readersBy = ({ node, parents }, link) => ends(node.graph, link, parents);

const readers = (place, slot) => linksFrom(place.node, slot).flatMap((link) => readersBy(place, link));

function ends(graph, link, parents) {
  const node = graph.getNodeById(link.target_id);
  if (!node) return parents.length ? readers({ node: parents.at(-1), parents: parents.slice(0, -1) }, link.target_slot) : [];
  const input = node.inputs[link.target_slot];
  if (!node.subgraph || node.mode === BYPASSED) return [{ node, parents, input }];
  const inner = node.subgraph.inputs.find(({ name }) => name === input.name)?.linkIds ?? [];
  const links = inner.map((id) => node.subgraph.getLink(id)).filter(Boolean);
  return links.flatMap((each) => ends(node.subgraph, each, [...parents, node]));
}

/** All that an output leads to, by way of the outputs for which `passes(reader, output)`. */
export function downstream(place, slot, passes) {
  const found = new Map();
  const visit = (from, index) => {
    for (const reader of readers(from, index)) {
      const key = `${idOf(reader)} ${reader.input?.name}`;
      if (found.has(key)) continue;
      found.set(key, reader);
      reader.node.outputs?.forEach((output, next) => passes(reader, output) && visit(reader, next));
    }
  };
  visit(place, slot);
  return [...found.values()];
}

/** Some packs' nodes pass a value on without a link, so any node that may do that counts as a use. */
export function isUsed(place) {
  const passes = (reader, { type }) => !hasMode(reader, MUTED) && (!hasMode(reader, BYPASSED) || type === reader.input?.type);
  const isEnd = (node) => node.constructor.nodeData?.output_node || !node.outputs?.length;
  const maySend = (node) => node.isVirtualNode && node.type !== "Reroute";
  const reached = place.node.outputs.flatMap((_, slot) => downstream(place, slot, passes));
  return reached.some((reader) => isOn(reader) && (isEnd(reader.node) || maySend(reader.node)));
}
