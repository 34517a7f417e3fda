// Knows which jobs each workflow tab has queued, and asks the server what its nodes have to show for them.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask } from "./server.js";
import { activeTab, isLoading, loaded } from "./tabs.js";

const STORAGE_KEY = "Quickstep.Jobs";
const MOST_JOBS = 500;
const MOST_TABS = 40;
const NOTHING = { started: [], statuses: {}, phases: {}, results: {} };
const NEWS = [
  ...["quickstep.status", "quickstep.benchmark", "execution_cached"],
  ...["execution_success", "execution_error", "execution_interrupted"],
];
const jobsByTab = new WeakMap();
const states = new WeakMap();
const listeners = [];
let isOffline = false;
let isAsking = false;
let isStale = false;

/** Its fields are those of `StatusStore.state` in compile/comfyui/ui/status_store.py. */
export const tabState = () => ({ ...(states.get(activeTab()) ?? NOTHING), isOffline });

/** `listener` is called when the state or the graph may have changed. It may be asynchronous. */
export const onChange = (listener) => listeners.push(listener);

export const redraw = () => Promise.all(isLoading() ? [] : listeners.map((listener) => listener()));

const nameOf = (tab) => `${tab.path} ${tab.activeState?.id}`;

const storedJobs = () => JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "{}");

function jobsOf(tab) {
  if (!jobsByTab.has(tab)) jobsByTab.set(tab, new Set(storedJobs()[nameOf(tab)]));
  return jobsByTab.get(tab);
}

function store(tab) {
  if (!jobsByTab.get(tab)?.size) return;
  const others = Object.entries(storedJobs()).filter(([name]) => name !== nameOf(tab));
  const latest = [...others, [nameOf(tab), [...jobsOf(tab)].slice(-MOST_JOBS)]].slice(-MOST_TABS);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(latest)));
  } catch {
    // The browser's storage is full, which costs only the status after a reload.
  }
}

function claim(tab, job) {
  if (!tab || !job || jobsOf(tab).has(job)) return;
  jobsOf(tab).add(job);
  store(tab);
  refresh();
}

/** The frontend's own record tells apart two tabs opened from one file. It is private, and may go. */
function jobRecord() {
  const execution = app.extensionManager._p?.state?.value?.execution;
  // `queuedJobs` lacks a job that ended before it was confirmed, on the frontends that have the paths.
  return execution?.jobIdToSessionWorkflowPath ?? execution?.queuedJobs ?? execution?.queuedPrompts;
}

/** Call just after a job is queued. */
export function claimQueuedJobs() {
  const record = jobRecord() ?? {};
  if (record instanceof Map) {
    const [job, path] = [...record].at(-1) ?? [];
    claim(app.extensionManager.workflow.getWorkflowByPath(path), job);
  } else {
    const [job, details] = Object.entries(record).at(-1) ?? [];
    claim(details?.workflow, job);
  }
}

function claimByWorkflowId({ prompt_id, workflow_id }) {
  const tabs = [activeTab(), ...app.extensionManager.workflow.openWorkflows];
  const isUnclaimed = !tabs.some((tab) => jobsByTab.get(tab)?.has(prompt_id));
  if (workflow_id && isUnclaimed) claim(tabs.find((tab) => tab?.activeState?.id === workflow_id), prompt_id);
}

/** Asks once more than it has begun to, however often it is called meanwhile. */
export async function refresh() {
  isStale = true;
  if (isAsking) return;
  isAsking = true;
  while (isStale) {
    await loaded();
    isStale = false;
    await askForTab(activeTab()).catch((error) => isOffline || console.warn(error));
  }
  isAsking = false;
}

async function askForTab(tab) {
  await redraw();
  const jobs = jobsOf(tab);
  if (!jobs.size) return;
  const state = await ask("state", { jobs: [...jobs] });
  states.set(tab, state);
  await redraw();
  const holdResults = Object.values(state.results);
  for (const job of state.started.slice(0, -1)) if (!holdResults.includes(job)) jobs.delete(job);
}

export function followJobs() {
  for (const event of NEWS) {
    api.addEventListener(event, ({ detail }) => {
      if (!jobRecord()) claimByWorkflowId(detail);
      refresh();
    });
  }
  for (const [event, isLost] of [["reconnecting", true], ["reconnected", false]]) {
    api.addEventListener(event, () => {
      isOffline = isLost;
      refresh();
    });
  }
  api.addEventListener("graphChanged", () => loaded().then(redraw));
  document.addEventListener("litegraph:set-graph", () => loaded().then(redraw), true);
  // A tab has a new name once it is saved.
  window.addEventListener("pagehide", () => app.extensionManager.workflow.openWorkflows.forEach(store));
}
