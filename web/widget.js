// Puts HTML on a node, in both renderers, and keeps the node as tall as that HTML.

import { app } from "../../scripts/app.js";
import { html } from "./dom.js";
import { amend, loaded } from "./tabs.js";

const MARGIN = 10;

/** Returns the element to fill. `height` is assumed until it has been drawn. */
export function addPanel(node, name, height) {
  const content = html("div", { class: `quickstep ${name}` });
  const needed = () => height + 2 * MARGIN;
  const widget = node.addDOMWidget(name, name, html("div", { class: "quickstep-frame" }, content), {
    serialize: false, // Keeps it out of the prompt.
    margin: MARGIN,
    getMinHeight: needed,
    getMaxHeight: needed,
  });
  widget.serialize = false; // Keeps it out of the saved workflow.
  ensureOnAdded(node);

  let drawn = false;
  new ResizeObserver(() => {
    if (!content.offsetHeight || !node.graph) return;
    const shrunk = drawn ? Math.max(0, height - content.offsetHeight) : 0;
    [height, drawn] = [content.offsetHeight, true];
    // A Vue node grows with its content, but does not shrink with it.
    const least = content.closest(".lg-node") ? 0 : node.computeSize()[1];
    const fitting = Math.max(node.size[1] - shrunk, least);
    if (fitting !== node.size[1]) node.setSize([node.size[0], fitting]);
    node.setDirtyCanvas(true, true);
    keepSize(node);
  }).observe(content);

  // The canvas renderer's panels lie over the canvas, and would swallow its zoom.
  content.addEventListener("wheel", (event) => {
    if (content.closest(".dom-widget")) app.canvas.processMouseWheel(event);
  });
  return content;
}

/** A panel is shown from `onAdded` on, which the frontend skips when it replaces a missing node. */
function ensureOnAdded(node) {
  const onAdded = node.onAdded;
  let isAdded = false;
  node.onAdded = (...args) => {
    isAdded = true;
    return onAdded?.apply(node, args);
  };
  setTimeout(() => node.graph && !isAdded && node.onAdded(node.graph));
}

/** Were its new height a change, each undo would make one more. A Vue node takes a frame or two to follow. */
async function keepSize(node) {
  for (let frames = 0; frames < 3; frames++) {
    await loaded();
    amend(node, (saved) => (saved.size = [node.size[0], node.size[1]]));
    await new Promise(requestAnimationFrame);
  }
}
