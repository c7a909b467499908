// Entry point: selects the view, and dispatches key presses and button clicks to actions.

import { RequestError, getJson } from "./api.js";
import { $, createElement, showToast } from "./dom.js";
import { pollLiveView } from "./live.js";
import { REVIEW_ACTIONS } from "./review/actions.js";
import { stopPlayback } from "./review/player.js";
import "./review/plots.js";
import { loadFirstRecording, loadRemainingRecordings } from "./review/recordings.js";
import { state, subscribe } from "./review/state.js";
import "./review/take_list.js";
import "./review/timeline.js";

const KEY_NAMES = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };
const SYMBOL_KEY_CODES = { BracketLeft: "[", BracketRight: "]", Minus: "-", Equal: "=", Slash: "/", Comma: ",", Period: "." };
// Only navigation and zoom auto-repeat. Holding any other key would apply its edit many times.
const AUTO_REPEAT_KEYS = /←|→|↑|↓|^[-+=,.]$/;

addEventListener("unhandledrejection", (event) => {
  if (!(event.reason instanceof RequestError)) return;
  event.preventDefault();
  showToast(event.reason.message);
});

const views = await getJson("views");
const hasBothViews = views.review && views.live;
const pageActions = {
  showHelp: { keys: ["?"], description: "Show this list", run: () => $("help").showModal() },
  ...(hasBothViews && {
    switchView: {
      keys: ["L"],
      description: "Switch between review and live",
      run: () => showView($("live").hidden ? "live" : "review"),
    },
  }),
};
const actionGroups = { ...(views.review && REVIEW_ACTIONS), Page: pageActions };
const allActions = Object.assign({}, ...Object.values(actionGroups));
const getEnabledActions = () => (state.recording && !$("review").hidden ? allActions : pageActions);

function updateTitle() {
  $("title").textContent = $("live").hidden ? (state.recording?.name ?? "") : "Live";
  document.title = `${$("title").textContent} · Clapboard`;
}

/** `name` is "review" or "live". */
function showView(name) {
  stopPlayback();
  document.body.dataset.view = name;
  for (const view of ["review", "live"]) $(view).hidden = view !== name;
  Object.assign($("switch"), { hidden: !hasBothViews, textContent: name === "live" ? "Review" : "Live" });
  updateTitle();
  pollLiveView();
}

/** Formats a keyboard event as actions list their keys, such as "Ctrl+Shift+Z". */
function formatShortcut({ key: character, code, shiftKey, ctrlKey, metaKey }) {
  // A key that types no ASCII character, as on a Cyrillic layout, acts as it does on a US keyboard.
  const usKey = SYMBOL_KEY_CODES[code] ?? code.match(/^(?:Key|Digit)(.)$/)?.[1];
  const key = usKey && !/^[ -~]$/.test(character) ? usKey : character;
  // Whether a symbol needs Shift depends on the keyboard layout.
  const isSymbol = /^[^a-z ]$/i.test(key);
  const name = KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return `${ctrlKey || metaKey ? "Ctrl+" : ""}${shiftKey && !isSymbol ? "Shift+" : ""}${name}`;
}

document.addEventListener("keydown", (event) => {
  if (!event.key || event.isComposing || document.querySelector("dialog[open]")) return;
  // A control of a dialog that has just closed keeps the focus until the next frame.
  const isFocused = (selector) => event.target.matches(selector) && !event.target.closest("dialog");
  // These keys activate the focused control.
  if (isFocused("button, summary, a") && [" ", "Enter"].includes(event.key)) return;
  if (isFocused("input, select, textarea")) {
    if (event.key === "Enter" || event.key === "Escape") event.target.blur();
    return;
  }
  const shortcut = formatShortcut(event);
  // Alt with an arrow key is the browser's back or forward.
  if (event.altKey && shortcut.length === 1 && AUTO_REPEAT_KEYS.test(shortcut)) return;
  const action = Object.values(getEnabledActions()).find(({ keys }) => keys.includes(shortcut));
  if (!action || (event.altKey && /[A-Z]/.test(shortcut))) return;
  event.preventDefault();
  if (!event.repeat || AUTO_REPEAT_KEYS.test(shortcut)) action.run();
});

document.addEventListener("click", ({ target, detail: clickCount }) => {
  const button = target.closest("button");
  // After a pointer click, Space must play, and not activate the control again.
  if (clickCount && !target.closest("dialog")) target.closest("button, summary")?.blur();
  if (button?.matches("[data-close]")) button.closest("dialog").close();
  getEnabledActions()[button?.dataset.action]?.run();
});

for (const button of document.querySelectorAll("[data-action]")) {
  const { keys = [], description = "" } = allActions[button.dataset.action] ?? {};
  button.title = keys.length ? `${description} (${keys[0]})` : description;
}
for (const [title, group] of Object.entries(actionGroups)) {
  const rows = Object.values(group)
    .filter(({ keys }) => keys.length)
    .map(({ keys, description }) =>
      createElement("p", "", createElement("span", "", description), ...keys.map((key) => createElement("kbd", "", key))),
    );
  $("key-list").append(createElement("section", "", createElement("h3", "", title), ...rows));
}

subscribe("recording", updateTitle);
showView(views.review ? "review" : "live");
if (views.review) {
  await loadFirstRecording().catch((error) => {
    showToast(error.message);
    if (!(error instanceof RequestError)) reportError(error);
  });
  await loadRemainingRecordings();
}
