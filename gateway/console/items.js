// A view for each kind of transcript item: `{node, beside?, update?}`.

import { sessionLink } from "./address.js";
import { h, icon, keyed, setText } from "./dom.js";
import { moment } from "./format.js";
import { markdownView } from "./markdown.js";
import { attachmentViews, longText, prose } from "./text.js";
import { toolView } from "./tool.js";

export function itemView(item, context) {
  return { prompt: promptView, step: stepView, marker: markerView }[item.type](item, context);
}

function promptView(prompt, { session, actions }) {
  const { text, images = [], files = [], time } = prompt;
  const button = (name, title, onclick) => h("button.quiet", { title, onclick }, name);
  const menu = h(
    "div.menu",
    null,
    button("Edit", "Go back to here, with other words", () => actions.edit(session, prompt)),
    button("Regenerate", "Go back to here, and answer anew", () => actions.regenerate(session, prompt)),
    button("Fork here", "Copy what came before into a new session", () => actions.fork(session, prompt)),
  );
  const node = h(
    "article.prompt",
    { ariaLabel: "You", title: moment(time) },
    prose(text),
    attachmentViews([...images, ...files]),
  );
  const update = () => menu.classList.toggle("away", session.busy);
  return { node, beside: menu, update };
}

function stepView(step, context) {
  const node = h("article.step", { ariaLabel: "Assistant" });
  const views = { text: textView, reasoning: reasoningView, tool: toolView };
  const show = keyed(node, (part) => views[part.type](part, context, step));
  let settled = false;

  function update() {
    if (settled) return;
    settled = step !== context.session.history.step && !step.parts.some((part) => part.inBackground);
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

function markerView({ icon: symbol, title, tone = "muted", note, detail, link }) {
  const line = [
    icon(symbol),
    h(
      "span",
      null,
      h("strong", null, title),
      note && ` ${note}`,
      link && h("a", { href: sessionLink(link) }, "this session"),
    ),
  ];
  if (!detail) return { node: h(`p.marker.${tone}`, { role: "note" }, line) };
  const node = h("details.aside", null, h(`summary.marker.${tone}`, null, line, icon("chevron")));
  node.addEventListener("toggle", () => node.append(longText(detail)), { once: true });
  return { node };
}
