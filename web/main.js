// Registers Quickstep with the frontend.

import { app } from "../../scripts/app.js";
import { addBenchmarkPanel, followBenchmarks, isBenchmark } from "./benchmark.js";
import { commands } from "./commands.js";
import { html } from "./dom.js";
import { followJobs, refresh } from "./jobs.js";
import { explainLostLinks } from "./onediff.js";
import { addStatusPanel, followStatus, hasStatus } from "./status.js";

app.registerExtension({
  name: "Quickstep",
  commands,
  settings: [
    {
      id: "Quickstep.SpeedUpEveryWorkflow", // nodes/every_workflow.py reads it.
      name: "Speed up every workflow",
      category: ["Quickstep", "Speed", "Speed up every workflow"],
      tooltip: "The server adds the Compile nodes to each job. Your graphs, files and pictures hold none of them.",
      type: "boolean",
      defaultValue: false,
    },
  ],
  menuCommands: [{ path: ["Edit"], commands: commands.map(({ id }) => id) }],
  getCanvasMenuItems: () => [
    null,
    ...commands.map(({ id, label }) => ({ content: label, callback: () => app.extensionManager.command.execute(id) })),
  ],
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("./quickstep.css", import.meta.url) }));
    followStatus();
    followBenchmarks();
    followJobs();
  },
  nodeCreated(node) {
    if (isBenchmark(node)) addBenchmarkPanel(node);
    else if (hasStatus(node)) addStatusPanel(node);
    else return;
    setTimeout(refresh); // By then it is in a graph.
  },
  afterConfigureGraph(missingNodes) {
    explainLostLinks(missingNodes);
    setTimeout(refresh);
  },
  // A frontend that keeps each tab's graph configures nothing when the user changes tabs.
  afterLoadGraph() {
    setTimeout(refresh);
  },
});
