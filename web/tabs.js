// The workflow tab that is showing, and the frontend's record of its states.

import { app } from "../../scripts/app.js";

const RETRY_MS = 50;

export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

/**
 * While a workflow loads, the graph and the active tab do not match yet. The newest frontends keep a graph and a
 * flag for each tab. ComfyUI 0.30's own frontend keeps one flag for all tabs.
 */
export function isLoading() {
  const { changeTracker: tracker, graph } = activeTab() ?? {};
  if (!tracker || app.configuringGraph || tracker._restoringState || (graph && graph !== app.rootGraph)) return true;
  return tracker.isLoadingGraph ?? tracker.constructor.isLoadingGraph;
}

export async function loaded() {
  while (isLoading()) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
}

/**
 * Makes a change of ours to `node` part of the tab's present state, so that it is no step to undo.
 * `edit` is given the node as it is saved. With `always`, it holds after an undo or a redo too.
 */
export function amend(node, edit, { always = false } = {}) {
  if (node.graph?.rootGraph !== app.rootGraph) return;
  const { activeState, undoQueue, redoQueue } = activeTab().changeTracker;
  for (const state of always ? [activeState, ...undoQueue, ...redoQueue] : [activeState]) {
    const graph = node.graph === app.rootGraph ? state : state.definitions?.subgraphs?.find(({ id }) => id === node.graph.id);
    const saved = graph?.nodes?.find(({ id, type }) => String(id) === String(node.id) && type === node.type);
    if (saved) edit(saved);
  }
}
