// Hands a job's events to the workflow tab that queued it. ComfyUI itself gives them to whichever tab is showing.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const RETRY_MS = 50;
const MOST_RETRIES = 600;
const LONGEST_LOAD_MS = 2000;
const mailboxes = [];
let lastLoad;

export function onJobEnd(listener) {
  const endings = ["execution_success", "execution_error", "execution_interrupted", "reconnecting"];
  for (const ending of endings) api.addEventListener(ending, listener);
}

export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

/**
 * The frontend's record of its jobs tells apart two tabs opened from the same file. It is private, and
 * empty after a reload, so the workflow's id stands in for it.
 */
function ownerOf({ prompt_id, workflow_id }) {
  const store = app.extensionManager._p?.state?.value?.execution;
  const recorded = (store?.queuedJobs ?? store?.queuedPrompts)?.[prompt_id]?.workflow;
  const tabs = [activeTab(), ...app.extensionManager.workflow.openWorkflows];
  return recorded ?? (workflow_id ? tabs.find((tab) => tab?.activeState?.id === workflow_id) : undefined);
}

/**
 * While a workflow loads, the graph and the active tab do not match yet. Older frontends have no flag for
 * that, so there a load ends when the tab changes, or after a while if it was the same tab's.
 */
function isLoading() {
  const probably = lastLoad?.tab === activeTab() && performance.now() - lastLoad?.time < LONGEST_LOAD_MS;
  return app.configuringGraph || (activeTab()?.changeTracker?.constructor.isLoadingGraph ?? probably);
}

/** A node inside subgraphs has an id such as "12:5". */
function nodeAt(id) {
  let [graph, node] = [app.rootGraph, undefined];
  for (const part of String(id).split(":")) {
    node = graph?.getNodeById(part);
    graph = node?.subgraph;
  }
  return node;
}

/** Keeps the latest message for each node of each tab. With `once`, only until it is delivered. */
export class Mailbox {
  #byTab = new WeakMap();
  #deliver;
  #once;

  constructor(deliver, { once = false } = {}) {
    this.#deliver = deliver;
    this.#once = once;
    mailboxes.push(this);
  }

  /** `address` has the job's `prompt_id` and `workflow_id`, and the id of the `node`. */
  post(address, message) {
    const tab = ownerOf(address);
    if (!tab) return;
    if (!this.#byTab.has(tab)) this.#byTab.set(tab, new Map());
    this.#byTab.get(tab).set(String(address.node), message);
    if (tab === activeTab() && !isLoading()) this.#hand(String(address.node));
  }

  deliverAll() {
    for (const id of [...(this.#byTab.get(activeTab())?.keys() ?? [])]) this.#hand(id);
  }

  #hand(id) {
    const messages = this.#byTab.get(activeTab());
    const [node, message] = [nodeAt(id), messages.get(id)];
    if (this.#once || !node) messages.delete(id);
    if (node) this.#deliver(node, message);
  }
}

/** Call when a workflow has been configured. The frontend has no hook for the end of the load. */
export function deliverAfterLoad() {
  lastLoad = { tab: activeTab(), time: performance.now() };
  deliverOnceLoaded(MOST_RETRIES);
}

function deliverOnceLoaded(retries) {
  setTimeout(() => {
    if (!isLoading()) mailboxes.forEach((mailbox) => mailbox.deliverAll());
    else if (retries > 0) deliverOnceLoaded(retries - 1);
  }, RETRY_MS);
}
