// Numbers, times and statuses in words.

const numbers = new Intl.NumberFormat("en");
const days = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const clockTimes = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

const STATUS_NAMES = { idle: "Idle", running: "Running", waiting: "Waiting", failed: "Failed" };

export const statusName = (status, asks, isRateLimited) =>
  asks ? "Needs you" : isRateLimited ? "Rate limited" : STATUS_NAMES[status];
export const clockTime = (time) => clockTimes.format(new Date(time));
export const amount = (value) => String(Number(Number(value).toPrecision(6)));

export const number = (value) => numbers.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const moment = (time) => moments.format(new Date(time));

export function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : days.format(new Date(time));
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

/** The start of `text` on one line, in at most `limit` code points. */
export function excerpt(text, limit) {
  const points = [
    ...text
      .trimStart()
      .slice(0, limit * 8)
      .replace(/\s+/g, " ")
      .trimEnd(),
  ];
  return points.length > limit ? `${points.slice(0, limit - 1).join("")}…` : points.join("");
}
