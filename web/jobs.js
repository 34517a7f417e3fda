// Knows which jobs each open workflow has queued, and asks the server what its nodes have to show for them.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { graphSignature } from "./graph.js";
import { ask } from "./server.js";
import { activeTab, isLoading, loaded } from "./tabs.js";

const STORAGE_KEY = "Quickstep.OpenWorkflows";
const MOST_JOBS = 500;
const MOST_WORKFLOWS = 40;
const NOTHING = { started: [], statuses: {}, phases: {}, titles: {}, with_results: [] };
const NEWS = [
  ...["quickstep.status", "quickstep.benchmark", "quickstep.ended", "execution_cached"],
  ...["execution_success", "execution_error", "execution_interrupted"],
];
const readStorage = () => JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "{}");

/**
 * A workflow's jobs belong to one spell of editing, for which its undo history stands. So they end when the workflow
 * is closed, and two tabs that were opened from one file each have their own.
 */
const sessions = new WeakMap();
const beforeReload = readStorage();
const ownNames = new Set();
const listeners = [];
let isOffline = false;
let isAsking = false;
let isStale = false;

const nameOf = (tab) => `${tab.path} ${tab.activeState?.id}`;

/** `jobs` has each job's id with the signature of the graph that was queued. `signature` is the graph's present one. */
function sessionOf(tab) {
  if (!sessions.has(tab.changeTracker)) sessions.set(tab.changeTracker, { jobs: new Map(), state: NOTHING });
  return sessions.get(tab.changeTracker);
}

/** The active tab's. It takes over the jobs from before a reload, if the graph has come back as it was left. */
function activeSession() {
  const [session, name] = [sessionOf(activeTab()), nameOf(activeTab())];
  const earlier = beforeReload[name];
  if (earlier || session.jobs.size) session.signature = graphSignature();
  if (earlier && earlier.signature === session.signature) session.jobs = new Map([...earlier.jobs, ...session.jobs]);
  if (earlier) ownNames.add(name);
  delete beforeReload[name];
  return session;
}

/** Only a tab that the frontend has restored takes over jobs. To open a file, the user first clicks or types. */
function forgetClosedTabs() {
  const isOpen = (name) => app.extensionManager.workflow.openWorkflows.some(({ path }) => name.startsWith(`${path} `));
  for (const name of Object.keys(beforeReload)) if (!isOpen(name)) delete beforeReload[name];
}

/**
 * The fields of the server's answer to "state". Also `hasRunPlain`, whether the latest job had no node of ours, and
 * `isOutdated(job)`, whether the graph has changed since that job.
 */
export function tabState() {
  const { state, jobs, signature, hasRunPlain } = sessionOf(activeTab());
  return { ...state, isOffline, hasRunPlain, isOutdated: (job) => Boolean(jobs.get(job)) && jobs.get(job) !== signature };
}

/** `listener` is called when the state or the graph may have changed. It may be asynchronous. */
export const onChange = (listener) => listeners.push(listener);

export async function redraw() {
  if (isLoading()) return;
  activeSession();
  await Promise.all(listeners.map((listener) => listener()));
}

/** For a reload. What other windows have stored stays. */
function remember() {
  const open = app.extensionManager.workflow.openWorkflows.filter((tab) => sessions.get(tab.changeTracker)?.jobs.size);
  const ours = open.map((tab) => [nameOf(tab), { signature: sessionOf(tab).signature, jobs: [...sessionOf(tab).jobs] }]);
  for (const [name] of ours) ownNames.add(name);
  const others = Object.entries(readStorage()).filter(([name]) => !ownNames.has(name));
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries([...others, ...ours].slice(-MOST_WORKFLOWS))));
  } catch {
    // The browser's storage is full, which costs only the status after a reload.
  }
}

/** The server sends this as soon as it has the prompt, when the tab that queued it is nearly always still showing. */
function claim({ prompt_id, workflow_id }) {
  const tabs = [activeTab(), ...app.extensionManager.workflow.openWorkflows];
  const isShowing = !isLoading() && app.rootGraph.id === workflow_id;
  const tab = isShowing ? activeTab() : tabs.find((each) => each?.changeTracker && each.activeState?.id === workflow_id);
  if (!tab) return;
  const session = sessionOf(tab);
  session.hasRunPlain = !prompt_id;
  if (!prompt_id) return redraw();
  if (isShowing) session.signature = graphSignature();
  const { jobs, signature } = session;
  jobs.set(prompt_id, signature);
  if (jobs.size > MOST_JOBS) jobs.delete(jobs.keys().next().value);
  remember();
  refresh();
}

/** Asks once more than it has begun to, however often it is called meanwhile. */
export async function refresh() {
  isStale = true;
  if (isAsking) return;
  isAsking = true;
  while (isStale) {
    await loaded();
    isStale = false;
    await askFor(activeSession()).catch((error) => isOffline || console.warn(error));
  }
  isAsking = false;
}

async function askFor(session) {
  await redraw();
  if (!session.jobs.size) return;
  const state = (session.state = await ask("state", { jobs: [...session.jobs.keys()] }));
  await redraw();
  for (const job of state.started.slice(0, -1)) if (!state.with_results.includes(job)) session.jobs.delete(job);
}

export function followJobs() {
  api.addEventListener("quickstep.queued", ({ detail }) => claim(detail));
  for (const event of NEWS) api.addEventListener(event, refresh);
  for (const [event, isLost] of [["reconnecting", true], ["reconnected", false]]) {
    api.addEventListener(event, () => {
      isOffline = isLost;
      refresh();
    });
  }
  api.addEventListener("graphChanged", () => loaded().then(redraw));
  document.addEventListener("litegraph:set-graph", () => loaded().then(redraw), true);
  for (const event of ["pointerdown", "keydown"]) window.addEventListener(event, forgetClosedTabs, true);
  window.addEventListener("pagehide", remember);
}
