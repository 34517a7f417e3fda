// Has the server read a node's text inputs as they are typed, since a folded input would hide its error.

import { origin } from "./graph.js";
import { redraw } from "./jobs.js";
import { ask } from "./server.js";

export const SETTINGS_NODE = "QuickstepOneDiffSettings";
const TEXT_INPUTS = ["config", "sweep", "save_as"];
const MOST_ANSWERS = 200;
const answers = new Map();

/** They are empty until the server has answered, and then the page is redrawn. */
function errorsOf(kind, name, text) {
  const key = JSON.stringify([kind, name, text]);
  if (text && !answers.has(key)) {
    if (answers.size >= MOST_ANSWERS) answers.clear();
    answers.set(key, []);
    ask("input-errors", { kind, inputs: { [name]: text } }).then(
      (errors) => {
        answers.set(key, Object.entries(errors).map(([input, message]) => `${input}: ${message}`));
        return redraw();
      },
      () => answers.delete(key),
    );
  }
  return answers.get(key) ?? [];
}

/** Messages such as "config: …". The text may have been typed into a subgraph's node, a primitive or OneDiff Settings. */
export function inputErrors(place) {
  return TEXT_INPUTS.flatMap((name) => {
    const { value, source } = origin(place, name);
    if (source?.node.type !== SETTINGS_NODE) return errorsOf(place.node.comfyClass, name, value);
    return errorsOf(SETTINGS_NODE, "mode", origin(source, "mode").value).map((each) => `${source.node.title}, ${each}`);
  });
}
