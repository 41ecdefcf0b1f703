// A view for each kind of transcript item: `{node, update?}`.

import { h, icon, keyed, setText } from "./dom.js";
import { moment } from "./format.js";
import { markdownView } from "./markdown.js";
import { longText } from "./text.js";
import { toolView } from "./tool.js";

const IMAGE_TYPE = /^image\/(png|jpeg|gif|webp)$/;

export function itemView(item, context) {
  return { prompt: promptView, step: stepView, marker: markerView }[item.type](item, context);
}

function promptView({ text, images = [], files = [], time }) {
  const pictures = images
    .filter((image) => IMAGE_TYPE.test(image.media_type))
    .map((image) => h("img", { src: `data:${image.media_type};base64,${image.data}`, alt: "Attached image" }));
  const names = files.map((file) => h("p", null, `Attached: ${file.name || file.media_type}`));
  return { node: h("article.prompt", { ariaLabel: "You", title: moment(time) }, longText(text), pictures, names) };
}

function stepView(step, context) {
  const node = h("article.step", { ariaLabel: "Assistant" });
  const views = { text: textView, reasoning: reasoningView, tool: toolView };
  const show = keyed(node, (part) => views[part.type](part, context, step));
  let settled = false;

  function update() {
    if (settled) return;
    settled = step !== context.session.step;
    node.classList.toggle("open", step.open);
    node.classList.toggle("partial", Boolean(step.error));
    node.ariaBusy = step.open;
    show(step.parts.filter((part) => part.type === "tool" || part.text));
  }

  return { node, update };
}

function textView(part) {
  const { node, update } = markdownView();
  return { node, update: () => update(part.text) };
}

function reasoningView(part, _, step) {
  const label = h("span");
  const text = markdownView();
  const node = h("details.reasoning", { ontoggle: update }, h("summary", null, label, icon("chevron")), text.node);

  function update() {
    setText(label, step.open && step.parts.length === 1 ? "Reasoning…" : "Reasoning");
    if (node.open) text.update(part.text);
  }

  return { node, update };
}

function markerView({ icon: symbol, title, tone = "muted", note, detail }) {
  const line = [icon(symbol), h("span", null, h("strong", null, title), note && ` ${note}`)];
  if (!detail) return { node: h(`p.marker.${tone}`, { role: "note" }, line) };
  const node = h("details.aside", null, h(`summary.marker.${tone}`, null, line, icon("chevron")));
  node.addEventListener("toggle", () => node.append(longText(detail)), { once: true });
  return { node };
}
