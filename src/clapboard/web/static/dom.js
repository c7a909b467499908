// DOM, formatting and scheduling helpers. Text is always inserted as text nodes, never parsed as markup.

const TOAST_BASE_MS = 2500;
const TOAST_MS_PER_CHARACTER = 50;
let toastTimer;

export const $ = (id) => document.getElementById(id);
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Creates an element. Falsy `children` are skipped, so that callers can write `condition && child`. */
export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

/** Formats `time_s` as minutes and seconds, such as "1:05.20". */
export function formatTime(time_s, decimals = 2) {
  const rounded_s = Number(Math.abs(time_s).toFixed(decimals));
  const seconds = (rounded_s % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  return `${time_s < 0 && rounded_s ? "−" : ""}${Math.floor(rounded_s / 60)}:${seconds}`;
}

/** Shows `message` at the bottom of the page, for a time that grows with its length. */
export function showToast(message) {
  Object.assign($("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), TOAST_BASE_MS + TOAST_MS_PER_CHARACTER * message.length);
}

/** Wraps an async `callback` so that it never runs concurrently. All calls made during a run cause one more run. */
export function coalesceCalls(callback) {
  let activeRun = null;
  let isPending = false;
  async function runWhilePending() {
    try {
      while (isPending) {
        isPending = false;
        await callback();
      }
    } finally {
      activeRun = null;
    }
  }
  return () => {
    isPending = true;
    return (activeRun ??= runWhilePending());
  };
}
