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

/** The places that read an output, each with its `input`. */
export const readers = ({ node, parents }, slot) => linksFrom(node, slot).flatMap((link) => ends(node.graph, link, parents));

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
