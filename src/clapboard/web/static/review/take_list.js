// The list of takes of all recordings, and the inspector panel that edits the selected ones.

import { $, capitalize, createElement, formatCount, formatTime } from "../dom.js";
import { editTakes } from "./edits.js";
import { seek, snapToFrame, stopPlayback } from "./player.js";
import { getUncheckedTakes, goToRecording, goToTake } from "./recordings.js";
import { getSortOrder } from "./sorting.js";
import {
  countEpisodes, emit, getAllTakes, getCheck, getCurrentTake, getDuration, getFindings, getListedTakes,
  getSelectedTakes, getTakeStatus, matchesFilter, selectTakes, state, subscribe,
} from "./state.js";

const MAX_TASK_SUGGESTIONS = 50;
const OUTCOME_TONES = { success: "good", failed: "bad", discarded: "off" };
const NO_TAKES_MESSAGE = "This recording has no takes, so export would fail. Drag on the timeline, or propose takes.";
// The takes that were selected when the task field got the focus, and whether its text has been edited since.
let takesBeingLabeled = [];
let isTaskEdited = false;
const sortedSection = createElement("section");

function renderTakeRow(take) {
  const { label, tone } = getTakeStatus(take);
  const order = getSortOrder();
  const details = [take.is_corrected && "edited", order?.formatScore?.(getCheck(take)) || `${getDuration(take).toFixed(1)} s`];
  // A sorted list has no heading for each recording.
  const description = [order && state.recordings.length > 1 && take.recording.name, take.task ?? "No task"].filter(Boolean).join(" · ");
  const row = createElement(
    "div",
    "take",
    createElement("small", "number muted", `${take.number}`),
    createElement("span", take.task ? "truncate" : "truncate muted", description),
    createElement("small", "muted", details.filter(Boolean).join(" · ")),
    createElement("span", `badge ${tone}`, label),
  );
  row.classList.toggle("selected", state.selection.has(take.key));
  return Object.assign(row, { take, title: description });
}

function updateRecordingSection(recording) {
  const { summary, error, section, name } = recording;
  const takes = getSortOrder() ? [] : (summary?.takes ?? []).filter(matchesFilter);
  const hasMessage = error || summary?.takes.length === 0;
  const hasHeading = getSortOrder() ? hasMessage : takes.length || !$("filter").value;
  const heading = Object.assign(createElement("h3", "truncate", name), { onclick: () => goToRecording(recording) });
  const children = [
    state.recordings.length > 1 && hasHeading && heading,
    error && createElement("p", "message bad", error),
    summary?.takes.length === 0 && createElement("p", "message warn", NO_TAKES_MESSAGE),
    ...takes.map(renderTakeRow),
  ];
  section.replaceChildren(...children.filter(Boolean));
}

/** Lists the takes of all recordings together if a sort order is selected. */
function updateSortedSection() {
  sortedSection.replaceChildren(...(getSortOrder() ? getListedTakes().map(renderTakeRow) : []));
}

function updateTakeCounts() {
  const takes = getAllTakes();
  const acceptedCount = takes.filter((take) => take.episode_count).length;
  const flaggedCount = takes.filter((take) => getTakeStatus(take).isFlagged).length;
  const loadingCount = state.recordings.filter(({ summary, error }) => !summary && !error).length;
  const uncheckedCount = getUncheckedTakes().length;
  const progress = loadingCount ? ` · reading ${loadingCount}` : uncheckedCount ? ` · checking ${uncheckedCount}` : "";
  $("take-counts").textContent = `${acceptedCount} of ${takes.length} kept${progress}`;
  $("flagged").textContent = flaggedCount ? `Next flagged (${flaggedCount})` : "None flagged";
  $("flagged").disabled = !flaggedCount;
}

/** Describes what export does with `takes`, which must not be empty. */
function formatEvaluation(takes) {
  const episodes = formatCount(countEpisodes(takes), "episode");
  if (takes.length > 1) return `These takes export as ${episodes}.`;
  const reasons = takes[0].exclusions.map(({ message }) => message).join("; ");
  if (!takes[0].episode_count) return `Excluded. ${capitalize(reasons)}.`;
  return reasons ? `This take exports as ${episodes}. Excluded: ${reasons}.` : "Export keeps this take.";
}

function renderFinding({ start_s, severity, message, advice }) {
  const time = createElement("b", "", formatTime(start_s, 1));
  const element = createElement("p", `message ${severity === "warning" ? "warn" : "bad"}`, time, " ", message);
  return Object.assign(element, { title: advice, onclick: () => seek(snapToFrame(start_s)) });
}

function updateInspectorHeading(takes) {
  const duration = `${takes.reduce((sum, take) => sum + getDuration(take), 0).toFixed(1)} s`;
  let [title, detail] = ["No take selected", ""];
  if (takes.length > 1) [title, detail] = [formatCount(takes.length, "take"), duration];
  else if (takes.length) {
    const [{ number, start_s, end_s }] = takes;
    [title, detail] = [`Take ${number}`, `${formatTime(start_s)} – ${formatTime(end_s)} · ${duration}`];
  }
  $("take-title").textContent = title;
  $("take-interval").textContent = detail;
}

function updateInspectorControls(takes) {
  const tasks = new Set(takes.map(({ task }) => task));
  if (document.activeElement !== $("task")) $("task").value = tasks.size === 1 ? (takes[0].task ?? "") : "";
  $("task").placeholder = tasks.size > 1 ? `${tasks.size} tasks. Type one for all.` : "What the robot does";
  for (const control of $("inspector").querySelectorAll("button, input")) {
    const { outcome, action } = control.dataset;
    control.disabled = action === "revertTakes" ? !takes.some((take) => take.is_corrected) : !takes.length;
    if (!outcome) continue;
    control.className = OUTCOME_TONES[outcome];
    control.ariaPressed = takes.length > 0 && takes.every((take) => take.outcome === outcome);
  }
}

function updateInspector() {
  const takes = getSelectedTakes();
  const singleTake = takes.length === 1 ? takes[0] : null;
  updateInspectorHeading(takes);
  updateInspectorControls(takes);
  const tone = !singleTake ? "off" : singleTake.episode_count ? "good" : getTakeStatus(singleTake).tone;
  const textContent = takes.length ? formatEvaluation(takes) : "";
  Object.assign($("evaluation"), { hidden: !takes.length, className: `message ${tone}`, textContent });
  $("findings").replaceChildren(...(singleTake ? getFindings(singleTake).map(renderFinding) : []));
}

function updateWarnings() {
  const { warnings } = state.recording.summary;
  $("warnings").hidden = !warnings.length;
  $("warnings").firstChild.textContent = `${formatCount(warnings.length, "message")} about this recording`;
  $("warnings").lastChild.replaceChildren(...warnings.map((warning) => createElement("li", "", warning)));
}

/** Highlights the selected rows, and scrolls the list to the current take. */
function updateSelectedRows() {
  const currentTake = getCurrentTake();
  for (const row of $("takes").querySelectorAll(".take")) {
    row.classList.toggle("selected", state.selection.has(row.take.key));
    if (row.take !== currentTake) continue;
    // On a narrow screen, scrollIntoView would also scroll the cameras out of the window.
    const [rowBox, listBox] = [row, $("takes")].map((element) => element.getBoundingClientRect());
    $("takes").scrollTop += Math.min(rowBox.top - listBox.top, 0) + Math.max(rowBox.bottom - listBox.bottom, 0);
  }
}

// Not "click": a row that is redrawn between the press and the release gets no click event.
$("takes").addEventListener("mousedown", (event) => {
  const take = event.target.closest(".take")?.take;
  if (!take || event.button) return;
  document.activeElement.blur();
  const [selectedTakes, listedTakes] = [getSelectedTakes(), getListedTakes()];
  if (event.shiftKey) {
    const indexes = [Math.max(listedTakes.indexOf(getCurrentTake()), 0), listedTakes.indexOf(take)];
    goToTake(take, listedTakes.slice(Math.min(...indexes), Math.max(...indexes) + 1));
  } else if (!event.ctrlKey && !event.metaKey) goToTake(take);
  else if (selectedTakes.includes(take)) selectTakes(selectedTakes.filter((other) => other !== take));
  else goToTake(take, selectedTakes);
});

$("task").addEventListener("focus", () => {
  stopPlayback();
  takesBeingLabeled = getSelectedTakes();
  const tasks = [...new Set(getAllTakes().map(({ task }) => task))].filter(Boolean).slice(0, MAX_TASK_SUGGESTIONS);
  $("known-tasks").replaceChildren(...tasks.map((task) => new Option(task)));
});
$("task").addEventListener("input", () => (isTaskEdited = true));
$("task").addEventListener("keydown", ({ key }) => key === "Escape" && (isTaskEdited = false));
$("task").addEventListener("blur", ({ target }) => {
  if (isTaskEdited && target.value.trim()) editTakes({ kind: "label", task: target.value }, takesBeingLabeled);
  else updateInspector();
  isTaskEdited = false;
});
$("filter").addEventListener("input", () => emit("filter"));
$("sort").addEventListener("change", ({ target }) => {
  // The arrow keys then move through the takes, and not through the menu.
  target.blur();
  emit("filter");
  const [worstTake] = getListedTakes();
  if (getSortOrder() && worstTake) goToTake(worstTake);
  else updateSelectedRows();
});

subscribe("filter", () => state.recordings.forEach(updateRecordingSection));
subscribe("filter summary findings", updateSortedSection);
subscribe("recordings", () => {
  const sections = state.recordings.map((recording) => (recording.section = createElement("section")));
  $("takes").replaceChildren(sortedSection, ...sections);
  state.recordings.forEach(updateRecordingSection);
});
subscribe("summary findings", (recording) => {
  updateRecordingSection(recording);
  updateTakeCounts();
  updateInspector();
  if (recording === state.recording) updateWarnings();
});
subscribe("recording", updateWarnings);
// The list shrinks when the inspector shows findings, which must not hide the current take.
new ResizeObserver(updateSelectedRows).observe($("takes"));
subscribe("selection", () => {
  updateSelectedRows();
  updateInspector();
});
