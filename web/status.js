// The status on every Compile node, and under each subgraph node that holds one.

import { app } from "../../scripts/app.js";
import { button, copy } from "./buttons.js";
import { captionsOf } from "./captions.js";
import { html } from "./dom.js";
import { allPlaces, BYPASSED, hasMode, idOf, isUsed, MUTED } from "./graph.js";
import { inputErrors } from "./input_errors.js";
import { onChange, tabState } from "./jobs.js";
import { ask } from "./server.js";
import { addPanel } from "./widget.js";

const LINE_HEIGHT = 16;
const ADDED = "/quickstep";
const addedPanel = html("details", { class: "quickstep quickstep-added", open: "" }, html("summary", {}, "Quickstep"), html("div"));
const panels = new WeakMap();
const drawn = new WeakMap();

export const hasStatus = (node) => Boolean(node.comfyClass?.startsWith("QuickstepCompile"));

/** A checkpoint loader has a second status, for its VAE. */
function withParts(place) {
  const hasVae = place.node.widgets.some(({ name, value }) => name === "vae_speedup" && value === "enable");
  return hasVae ? [place, { ...place, part: "/vae" }] : [place];
}

const idle = (headline, remark) => ({ tone: "idle", headline, remark });

function statusAt(place, state) {
  if (hasMode(place, MUTED)) return idle("Muted");
  if (hasMode(place, BYPASSED)) return idle("Bypassed", "Nothing is sped up here.");
  const [error] = inputErrors(place);
  if (error) return { tone: "error", headline: "This setting cannot be used", remark: error };
  if (!isUsed(place)) return idle("Not in use", "Its output leads to nothing that is saved or shown.");
  return reported(idOf(place) + (place.part ?? ""), state);
}

/** What the server has for the node of that id in the prompt. */
function reported(node, state) {
  if (state.isOffline) return idle("No connection to ComfyUI");
  const [status, job] = [state.statuses[node], state.started.at(-1)];
  if (!status) return idle(job ? "Not run in the latest job" : "Not run yet");
  if (!status.facts) return status;
  const shown = { ...status, address: { job, node } };
  if (state.isOutdated(job) && !state.is_running) {
    return { ...shown, ...idle("Outdated", `The workflow has changed since this job: ${status.headline}`) };
  }
  return status.is_earlier ? { ...shown, remark: `From an earlier job · ${status.remark}` } : shown;
}

/** Says which of several it is. `owner` shows it, and is its node or one of its parents. */
function labelOf({ node, parents, part }, owner, count) {
  const uses = count > 1 ? parents.filter((parent) => parent !== owner).map(({ title, id }) => `${title} #${id}`) : [];
  return [...uses, ...(node === owner ? [] : [node.title]), ...(part ? ["VAE"] : [])].join(" › ");
}

function newRow() {
  const row = html("details", { class: "quickstep-status" }, html("summary", { role: "status" }), html("div"));
  row.firstChild.addEventListener("click", (event) => "opens" in row.dataset || event.preventDefault());
  return row;
}

/** The row itself stays, so that it stays open. */
function drawRow(row, label, status) {
  const key = JSON.stringify([label, status]);
  if (drawn.get(row) === key) return;
  drawn.set(row, key);
  const { tone, headline, remark, details = [], address } = status;
  row.dataset.tone = tone;
  row.toggleAttribute("data-opens", Boolean(address));
  row.open &&= Boolean(address);
  const texts = [label && html("small", {}, label), html("b", {}, headline), remark && html("small", {}, remark)];
  row.firstChild.replaceChildren(html("span", { class: "quickstep-dot" }), html("span", {}, texts));
  const facts = details.map(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]);
  const report = button("Copy report", () => ask("report", address).then(copy, () => "No answer"));
  row.lastChild.replaceChildren(...(address ? [html("dl", {}, facts), report] : []));
}

export function addStatusPanel(node) {
  panels.set(node, addPanel(node, "quickstep-statuses", LINE_HEIGHT));
}

/** Each row is a label and a status. */
function drawRows(panel, rows) {
  while (panel.children.length > rows.length) panel.lastChild.remove();
  rows.forEach((row, index) => drawRow(panel.children[index] ?? panel.appendChild(newRow()), ...row));
}

/** The nodes that the server has added under Speed up every workflow are in no graph, so they share one panel. */
function drawAddedNodes(state) {
  const added = Object.keys(state.statuses).filter((node) => node.includes(ADDED) && !state.hasRunPlain).sort();
  drawRows(addedPanel.lastChild, added.map((node) => [state.titles[node], reported(node, state)]));
  if (!added.length) addedPanel.remove();
  else if (!addedPanel.isConnected) app.canvas.canvas.parentElement.append(addedPanel);
}

function drawAll() {
  const state = tabState();
  const ours = allPlaces().filter(({ node }) => hasStatus(node)).flatMap(withParts);
  const statuses = new Map(ours.map((place) => [place, statusAt(place, state)]));
  const holders = [...new Set(ours.flatMap(({ parents }) => parents))];
  const captions = captionsOf(holders).map((caption, index) => [holders[index], caption]);
  for (const [owner, panel] of new Map([...ours.map(({ node }) => [node, panels.get(node)]), ...captions])) {
    const places = ours.filter(({ node, parents }) => node === owner || parents.includes(owner));
    const usesOf = (place) => places.filter(({ node, part }) => node === place.node && !part).length;
    drawRows(panel, places.map((place) => [labelOf(place, owner, usesOf(place)), statuses.get(place)]));
  }
  drawAddedNodes(state);
}

export const followStatus = () => onChange(drawAll);
