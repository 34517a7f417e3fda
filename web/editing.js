// What every change that we make to a workflow needs: one step to undo, and a word to the user.

import { app } from "../../scripts/app.js";
import { allPlaces } from "./graph.js";
import { redraw } from "./jobs.js";
import { activeTab } from "./tabs.js";

export const tell = (severity, summary, detail) => app.extensionManager.toast.add({ severity, summary, detail, life: 8000 });

export function asOneStep(change) {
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
