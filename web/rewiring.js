// Puts a node into the links of an output, and takes one out again.

import { linksFrom, linkTo } from "./graph.js";

const GAP = 50;
const STATUS_HEIGHT = 36;
const GRID = 40;
const FARTHEST = 60;

/** Makes the link from the start of `from` to the end of `to`. Either may be the edge of a subgraph. A `direct` one has no reroutes. */
export function join(graph, from, to, { direct = false } = {}) {
  const [source, target] = [graph.getNodeById(from.origin_id), graph.getNodeById(to.target_id)];
  const reroute = direct ? undefined : (to.parentId ?? from.parentId);
  if (!source) graph.inputs[from.origin_slot].connect(target.inputs[to.target_slot], target, reroute);
  else if (!target) graph.outputs[to.target_slot].connect(source.outputs[from.origin_slot], source, reroute);
  else source.connect(from.origin_slot, target, to.target_slot, reroute);
}

/** Each new `node` has one output, and its `links` all leave one output of its `source`. A graph's nodes form one column. */
export function insertAll(additions) {
  for (const graph of new Set(additions.map(({ source }) => source.graph))) {
    const column = additions.filter(({ source }) => source.graph === graph);
    const heights = column.map(({ node }) => node.size[1] + 2 * STATUS_HEIGHT + GAP);
    const width = Math.max(...column.map(({ node }) => node.size[0]));
    let [x, y] = freePlace([width, heights.reduce((sum, each) => sum + each) - GAP], column[0].source);
    column.forEach(({ node, source, links }, index) => {
      node.pos = [x, y];
      // Else a node that is out of sight grows later, which the frontend takes for a step to undo.
      node.setSize([width, node.size[1] + STATUS_HEIGHT]);
      y += heights[index];
      graph.add(node);
      source.connect(links[0].origin_slot, node, 0);
      for (const link of links) join(graph, { origin_id: node.id, origin_slot: 0 }, link);
    });
  }
}

/** Puts `nodes`, one after the other and near `neighbour`, into `links`, which all leave one output. */
export function insertChain(nodes, links, neighbour) {
  const { graph } = neighbour;
  let from = { origin_id: links[0].origin_id, origin_slot: links[0].origin_slot };
  for (const node of nodes) {
    node.setSize([node.size[0], node.size[1] + STATUS_HEIGHT]);
    node.pos = freePlace(node.size, graph.getNodeById(from.origin_id) ?? neighbour);
    graph.add(node);
    join(graph, from, { target_id: node.id, target_slot: 0 });
    from = { origin_id: node.id, origin_slot: 0 };
  }
  if (nodes.length) for (const link of links) join(graph, from, link);
}

/** Joins what feeds the node's first input to all that read its output. `places` are the workflow's. */
export function takeOut(node, places) {
  bridge(node, 0, 0, places);
  node.graph.remove(node);
}

function bridge(node, input, output, places) {
  const { graph } = node;
  const from = linkTo(node, input);
  for (const to of from ? linksFrom(node, output) : []) {
    if (graph.getNodeById(from.origin_id) || graph.getNodeById(to.target_id)) {
      join(graph, from, to);
      continue;
    }
    // No link can run straight through a subgraph, so it goes around.
    for (const use of new Set(places.map((place) => place.node).filter((each) => each.subgraph === graph))) {
      bridge(use, use.findInputSlot(graph.inputs[from.origin_slot].name), to.target_slot, places);
    }
  }
}

/** The nearest to the right of `source` that covers no node. */
export function freePlace([width, height], source) {
  const covers = ([x, y], { pos, size }) =>
    x < pos[0] + size[0] + GAP && pos[0] < x + width + GAP && y < pos[1] + size[1] + GAP && pos[1] < y + height + 2 * GAP;
  const steps = Array.from({ length: 2 * FARTHEST + 1 }, (_, index) => (index - FARTHEST) * GRID);
  const moves = steps.flatMap((x) => steps.map((y) => [x, y])).sort((a, b) => Math.hypot(...a) - Math.hypot(...b));
  const spots = moves.map(([x, y]) => [source.pos[0] + source.size[0] + GAP + x, source.pos[1] + y]);
  return spots.find((spot) => !source.graph.nodes.some((other) => covers(spot, other))) ?? spots[0];
}
