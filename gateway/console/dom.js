// Building nodes. Text only ever becomes a text node: nothing in the console parses HTML.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** `h("p.hint", {title: "x"}, "text", node)`. `props` are DOM properties, and falsy children are left out. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), props);
  if (classes.length) node.className = classes.join(" ");
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("class", `icon icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#i-${name}`);
  return svg;
}

/** Rewriting equal text would drop the reader's selection, and make a live region speak again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `nodes` the children of `parent`. Those that stay in order are not moved, so they keep their state. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  const focused = document.activeElement;
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

/** Returns a function that shows a list of values in `parent`. `create(value)` gives a `{node, beside?, update?}` for each. */
export function keyed(parent, create, key = (value) => value) {
  let views = new Map();
  return (values) => {
    views = new Map(values.map((value) => [key(value), views.get(key(value)) ?? create(value)]));
    for (const value of values) views.get(key(value)).update?.(value);
    setChildren(
      parent,
      [...views.values()].flatMap((view) => (view.beside ? [view.node, view.beside] : view.node)),
    );
  };
}

/** Returns a function that asks for one call of `paint` soon. A slow paint delays the next, to leave time for typing. */
export function paced(paint) {
  let asked = false;
  let restUntil = 0;

  function run() {
    const start = performance.now();
    asked = false;
    paint();
    restUntil = start + 3 * (performance.now() - start);
  }

  return () => {
    if (asked) return;
    asked = true;
    // A hidden tab gets no frames, yet its title should still tell of an approval.
    setTimeout(() => (document.hidden ? run() : requestAnimationFrame(run)), restUntil - performance.now());
  };
}
