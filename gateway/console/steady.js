// A click must reach what the person saw. So rows keep their places under the pointer, and a button that decides
// something takes no click for a moment after it has appeared or moved.

import { byId } from "./dom.js";

const DECIDING = ".approval :is(.actions, form) button, #resume, #inbox button, #grants button";
const SETTLE_MS = 500;
const places = new WeakMap();
const timers = new WeakMap();

/**
 * Returns a function that arranges `container`'s rows. While the pointer is there, the rows keep their order, new ones
 * come last, and one that has gone stays with `isGone`. A new `subject` is another list, and starts afresh.
 * With `restMs`, a pointer that has rested so long holds nothing.
 */
export function steadyRows(container, repaint, { key = (row) => row.id, restMs = Infinity } = {}) {
  let listed = [];
  let listedSubject;
  let movedAt = 0;
  container.addEventListener("pointerleave", repaint);
  container.addEventListener("pointermove", () => (movedAt = performance.now()));
  const isHeld = () =>
    matchMedia("(hover: hover)").matches && container.matches(":hover") && performance.now() - movedAt < restMs;

  return (rows, subject) => {
    if (subject === listedSubject && isHeld()) {
      const fresh = new Map(rows.map((row) => [key(row), row]));
      const kept = listed.map((row) => fresh.get(key(row)) ?? { ...row, isGone: true });
      for (const row of listed) fresh.delete(key(row));
      rows = [...kept, ...fresh.values()];
    }
    [listed, listedSubject] = [rows, subject];
    return rows;
  };
}

/** Call it after whatever may have changed the layout. */
export function noteMoves() {
  for (const button of document.querySelectorAll(DECIDING)) {
    const [before, now] = [places.get(button), placeOf(button)];
    places.set(button, now);
    if (now && !(before && now.every((edge, index) => Math.abs(edge - before[index]) < 2))) disarm(button);
  }
}

function placeOf(button) {
  const { top, left, width } = button.getBoundingClientRect();
  return width ? [top, left] : null;
}

/** Also for a button that has not moved, when what it decides has changed. */
export function disarm(button) {
  clearTimeout(timers.get(button));
  button.ariaDisabled = "true";
  timers.set(
    button,
    setTimeout(() => (button.ariaDisabled = null), SETTLE_MS),
  );
}

// The page notes its own scrolling at once. What is left by the time of this event is the person's.
addEventListener(
  "scroll",
  () => {
    for (const button of document.querySelectorAll(DECIDING))
      if (places.get(button)) places.set(button, placeOf(button));
  },
  { capture: true, passive: true },
);
// A key has no `detail`, and goes where the focus is. The first click of a double click may have changed the page.
addEventListener(
  "click",
  (event) => {
    const button = event.target.closest("button:not(.more)");
    const isEarly = button?.ariaDisabled === "true" && button.matches(DECIDING);
    if (!button || event.detail < (isEarly ? 1 : 2)) return;
    event.stopImmediatePropagation();
    event.preventDefault();
  },
  true,
);
const sizes = new ResizeObserver(noteMoves);
for (const node of [byId("scroller"), ...byId("scroller").children]) sizes.observe(node);
