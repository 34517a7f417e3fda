// Buttons that say what they have done.

import { html } from "./dom.js";

const FEEDBACK_MS = 1500;

/** `action` returns what the button says for a moment afterwards. */
export function button(label, action) {
  const element = html("button", { type: "button" }, label);
  element.addEventListener("click", async () => {
    element.textContent = await action();
    setTimeout(() => (element.textContent = label), FEEDBACK_MS);
  });
  return element;
}

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return "Copied";
  } catch {
    // A page served over plain HTTP from another computer has no clipboard API.
    const area = document.body.appendChild(html("textarea", { style: "position: fixed; opacity: 0" }, text));
    area.addEventListener("copy", (event) => event.stopPropagation());
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    return copied ? "Copied" : "Not allowed";
  }
}
