// A file in ComfyUI's API format does not name its nodes' outputs, so the editor loses the links of a missing node.

import { app } from "../../scripts/app.js";

/** `missing` lists the nodes that the editor does not know, each with its registered replacement. */
export function explainLostLinks(missing = []) {
  const hasLostLinks = ({ nodeId, replacement }) =>
    replacement?.output_mapping?.length && app.rootGraph.getNodeById(nodeId)?.outputs.length === 0;
  const replacements = missing.filter(hasLostLinks).map(({ replacement }) => replacement);
  if (!replacements.some(({ new_node_id }) => new_node_id.startsWith("Quickstep"))) return;
  const inputs = replacements.flatMap(({ input_mapping }) => input_mapping ?? []).filter((each) => each.old_id);
  const pairs = [...replacements.map((each) => [each.old_node_id, each.new_node_id]), ...inputs.map((each) => [each.old_id, each.new_id])];
  const steps = new Set(pairs.filter(([old, now]) => old !== now).map(([old, now]) => `${old} with ${now}`));
  const detail = `In a text editor, replace ${[...steps].join(", and ")}. Then open the file again. ComfyUI's API runs it as it is.`;
  app.extensionManager.toast.add({ severity: "warn", summary: "This OneDiff file is in API format, and has lost links", detail });
}
