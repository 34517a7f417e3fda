// The two pictures, with a slider between them.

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

export function pictureSlider(pictures, sides) {
  if (pictures.length !== sides.length) return null;
  const images = sides.map(({ label }, index) => picture(pictures[index], label));
  const frame = html("div", { class: "quickstep-pictures" }, images);
  if (images.length === 2) {
    const label = `Divider between ${sides[0].label} and ${sides[1].label}`;
    const slider = html("input", { type: "range", min: 0, max: 100, step: 0.5, value: 50, "aria-label": label });
    slider.addEventListener("input", () => frame.style.setProperty("--split", `${slider.value}%`));
    const tags = sides.map(({ name, label }) => html("span", { class: "quickstep-tag", "data-side": name }, label));
    frame.append(...tags, html("span", { class: "quickstep-divider" }), slider);
  }
  return frame;
}
