// The two pictures, with a slider between them and a choice of frame.

import { api } from "../../scripts/api.js";
import { html } from "./dom.js";

/** Shows the workflow's small copy, then the lossless one if the server still has it. */
function picture({ file, jpeg }, label) {
  const image = html("img", { alt: label, draggable: "false", src: `data:image/jpeg;base64,${jpeg}` });
  if (/^quickstep_[0-9a-f]{32}\.png$/.test(file)) {
    const lossless = new Image();
    lossless.onload = () => (image.src = lossless.src);
    lossless.src = api.apiURL(`/view?type=temp&filename=${file}`);
  }
  return image;
}

/** Each of `frames` has a `label`, and `pictures` with one for each side. */
export function comparison(frames, sides) {
  if (frames[0]?.pictures.length !== sides.length) return null;
  const drawn = (pictures) => sides.map(({ label }, index) => picture(pictures[index], label));
  const frame = html("div", { class: "quickstep-pictures" }, drawn(frames[0].pictures));
  if (sides.length === 2) {
    const label = `Divider between ${sides[0].label} and ${sides[1].label}`;
    const slider = html("input", { type: "range", min: 0, max: 100, step: 0.5, value: 50, "aria-label": label });
    slider.addEventListener("input", () => frame.style.setProperty("--split", `${slider.value}%`));
    const tags = sides.map(({ name, label }) => html("span", { class: "quickstep-tag", "data-side": name }, label));
    frame.append(...tags, html("span", { class: "quickstep-divider" }), slider);
  }
  if (frames.length < 2) return frame;
  const picker = html("input", { type: "range", min: 0, max: frames.length - 1, value: 0, "aria-label": "Frame" });
  const caption = html("span", {}, frames[0].label);
  picker.addEventListener("input", () => {
    const { label, pictures } = frames[picker.value];
    const images = drawn(pictures);
    frame.querySelectorAll("img").forEach((image, index) => image.replaceWith(images[index]));
    caption.textContent = label;
  });
  // With Vue nodes, a drag would move the node.
  picker.addEventListener("pointerdown", (event) => event.stopPropagation());
  return [frame, html("label", { class: "quickstep-picker" }, picker, caption)];
}
