// The live line on every Compile node.

import { api } from "../../scripts/api.js";
import { html } from "./dom.js";
import { Mailbox, onJobEnd } from "./owner.js";
import { addPanel } from "./widget.js";

const LINE_HEIGHT = 16;
const lines = new WeakMap();

function tone({ activity, calls, fallbacks }) {
  if (activity) return "working";
  if (fallbacks) return "fallback";
  return Object.keys(calls).length ? "fast" : "idle";
}

function draw(line, tone, text) {
  line.dataset.tone = tone;
  line.replaceChildren(html("span", { class: "quickstep-dot" }), html("span", {}, text));
}

export function addStatusLine(node) {
  const line = addPanel(node, "quickstep-status", LINE_HEIGHT);
  line.setAttribute("role", "status");
  draw(line, "idle", "Not run yet");
  lines.set(node, line);
}

export function followStatus() {
  const mailbox = new Mailbox((node, { tone, text }) => lines.has(node) && draw(lines.get(node), tone, text));
  const working = new Map();
  api.addEventListener("quickstep.status", ({ detail }) => {
    if (detail.activity) working.set(detail.node, detail);
    else working.delete(detail.node);
    const stopping = detail.activity && detail.cancelling ? " · stopping after this part" : "";
    mailbox.post(detail, { tone: tone(detail), text: detail.line + stopping });
  });
  // A job that is cancelled in the middle of a build sends no last word.
  onJobEnd(() => {
    for (const status of working.values()) {
      mailbox.post(status, { tone: tone({ ...status, activity: "" }), text: status.path || "Stopped" });
    }
    working.clear();
  });
}
