// Registers Quickstep with the frontend.

import { app } from "../../scripts/app.js";
import { addBenchmarkPanel, followBenchmarks } from "./benchmark.js";
import { html } from "./dom.js";
import { deliverAfterLoad } from "./owner.js";
import { addStatusLine, followStatus } from "./status.js";

app.registerExtension({
  name: "Quickstep",
  init() {
    document.head.append(html("link", { rel: "stylesheet", href: new URL("./quickstep.css", import.meta.url) }));
    followStatus();
    followBenchmarks();
  },
  nodeCreated(node) {
    if (node.comfyClass === "QuickstepBenchmark") addBenchmarkPanel(node);
    else if (node.comfyClass?.startsWith("QuickstepCompile")) addStatusLine(node);
  },
  afterConfigureGraph: () => deliverAfterLoad(),
});
