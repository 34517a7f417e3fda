// The workflow tab that is showing, and the frontend's record of its states.

import { app } from "../../scripts/app.js";

const RETRY_MS = 50;
const LONGEST_LOAD_MS = 2000;
let lastLoad;

export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

/** Call when a workflow has been configured. Older frontends have no hook for the end of the load. */
export function noteLoad() {
  lastLoad = { tab: activeTab(), time: performance.now() };
}

/**
 * While a workflow loads, the graph and the active tab do not match yet. The newest frontends keep a graph and a
 * flag for each tab. The oldest have no flag, so there a load ends when the tab changes, or after a while.
 */
export function isLoading() {
  const { changeTracker: tracker, graph } = activeTab() ?? {};
  if (!tracker || app.configuringGraph || tracker._restoringState || (graph && graph !== app.rootGraph)) return true;
  const probably = lastLoad?.tab === activeTab() && performance.now() - lastLoad?.time < LONGEST_LOAD_MS;
  return tracker.isLoadingGraph ?? tracker.constructor.isLoadingGraph ?? probably;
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
