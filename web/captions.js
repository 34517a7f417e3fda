// Hangs HTML under a subgraph's node, in both renderers. The frontend lets nothing add a widget to such a node.

import { app } from "../../scripts/app.js";
import { html } from "./dom.js";

const NARROWEST = 260;
const GAP = 6;
const captions = new Map();
let isFollowing = false;

/** Returns an element to fill for each of `nodes`, and removes those of all others. */
export function captionsOf(nodes) {
  for (const [node, caption] of captions) {
    if (nodes.includes(node)) continue;
    caption.remove();
    captions.delete(node);
  }
  for (const node of nodes.filter((each) => !captions.has(each))) {
    const caption = html("div", { class: "quickstep quickstep-caption", hidden: "" });
    caption.addEventListener("wheel", (event) => app.canvas.processMouseWheel(event));
    app.canvas.canvas.parentElement.append(caption);
    captions.set(node, caption);
  }
  if (!isFollowing) follow();
  return nodes.map((node) => captions.get(node));
}

/** No event tells of every move, zoom and resize. */
function follow() {
  const { graph, ds } = app.canvas;
  for (const [node, caption] of captions) {
    const height = node.flags.collapsed ? 0 : node.size[1];
    const [x, y] = [node.pos[0] + ds.offset[0], node.pos[1] + height + GAP + ds.offset[1]];
    caption.hidden = node.graph !== graph;
    caption.style.width = `${Math.max(node.size[0], NARROWEST)}px`;
    caption.style.transform = `scale(${ds.scale}) translate(${x}px, ${y}px)`;
  }
  isFollowing = captions.size > 0;
  if (isFollowing) requestAnimationFrame(follow);
}
