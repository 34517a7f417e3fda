// Has the server read a node's text inputs as they are typed, since a folded input would hide its error.

import { redraw } from "./jobs.js";
import { ask } from "./server.js";

const TEXT_INPUTS = ["config", "sweep", "save_as"];
const latest = new WeakMap();

/** Messages such as "config: …". They are empty until the server has answered, and then the page is redrawn. */
export function inputErrors(node) {
  const isLinked = (name) => node.inputs.some((input, slot) => input.name === name && node.isInputConnected(slot));
  const typed = node.widgets.filter(({ name, value }) => TEXT_INPUTS.includes(name) && value && !isLinked(name));
  const inputs = Object.fromEntries(typed.map(({ name, value }) => [name, value]));
  const key = JSON.stringify(inputs);
  if (latest.get(node)?.key !== key) {
    const question = { key, errors: [] };
    latest.set(node, question);
    if (typed.length) {
      ask("input-errors", { kind: node.comfyClass, inputs }).then(
        (errors) => {
          question.errors = Object.entries(errors).map(([name, message]) => `${name}: ${message}`);
          return redraw();
        },
        () => latest.delete(node),
      );
    }
  }
  return latest.get(node).errors;
}
