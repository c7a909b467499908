// The inspector's field that shows the subtask at the playhead, and names that or a new one.

import { $, createElement, formatTime, showToast } from "../../dom.js";
import { stopPlayback } from "../player.js";
import { getAllTakes, state, subscribe } from "../state.js";
import {
  NO_TAKE_MESSAGE, addSubtask, findSubtask, findTakeAtPlayhead, getSteps, renameSubtask, resolveStartTime, suggestName,
} from "./edits.js";

const MAX_USED_NAME_COUNT = 50;
const [field, suggestionList] = [$("subtask"), $("subtask-suggestions")];
// While the field has the focus: {take, start_s, isNew, initialValue}.
let target = null;

function updateField() {
  if (target) return;
  const take = findTakeAtPlayhead();
  field.value = (take && findSubtask(take, state.time_s)?.name) ?? "";
  field.placeholder = take ? "None at the playhead" : "The playhead is outside the take";
}

/** Returns the steps of the task of `take`, followed by the other names in the takes of that task. */
function listSuggestions(take) {
  const usedNames = getAllTakes().flatMap(({ task, subtasks }) => (task === take.task ? subtasks.map(({ name }) => name) : []));
  return [...new Set([...getSteps(take), ...[...new Set(usedNames)].slice(0, MAX_USED_NAME_COUNT)])].filter(Boolean);
}

function highlightSuggestion() {
  for (const button of suggestionList.children) button.ariaPressed = button.value === field.value;
}

/** Focuses the field. With `isNew`, the name starts a subtask at the playhead; otherwise it renames the one there. */
export function focusSubtaskField({ isNew }) {
  const take = findTakeAtPlayhead();
  if (!take) {
    field.blur();
    return showToast(NO_TAKE_MESSAGE);
  }
  stopPlayback();
  updateField();
  const subtask = findSubtask(take, state.time_s);
  const start_s = isNew ? resolveStartTime(take, state.time_s) : (subtask ?? take).start_s;
  target = { take, start_s, isNew: isNew || !subtask, initialValue: isNew ? null : field.value };
  if (isNew) field.value = suggestName(take, start_s);
  field.placeholder = `Name from ${formatTime(start_s)}`;
  const renderSuggestion = (name) => Object.assign(createElement("button", "truncate", name), { value: name, title: name, tabIndex: -1 });
  suggestionList.replaceChildren(...listSuggestions(take).map(renderSuggestion));
  suggestionList.hidden = !suggestionList.children.length;
  highlightSuggestion();
  field.focus();
  field.select();
}

field.addEventListener("focus", () => target ?? focusSubtaskField({ isNew: false }));
field.addEventListener("input", highlightSuggestion);
field.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") target = null;
  const buttons = [...suggestionList.children];
  if (!["ArrowDown", "ArrowUp"].includes(event.key) || !buttons.length) return;
  event.preventDefault();
  const index = buttons.findIndex((button) => button.value === field.value);
  const button = buttons.at(event.key === "ArrowDown" ? (index + 1) % buttons.length : Math.max(index, 0) - 1);
  field.value = button.value;
  field.select();
  button.scrollIntoView({ block: "nearest" });
  highlightSuggestion();
});
field.addEventListener("blur", () => {
  const name = field.value.trim();
  if (target && field.value !== target.initialValue) {
    if (!target.isNew) renameSubtask(target.take, target.start_s, name);
    else if (name) addSubtask(target.take, target.start_s, name);
  }
  target = null;
  suggestionList.hidden = true;
  updateField();
});

// The field must keep the focus until the click, since it saves on blur.
suggestionList.addEventListener("mousedown", (event) => event.preventDefault());
suggestionList.addEventListener("click", ({ target: button }) => {
  if (!button.matches("button")) return;
  field.value = button.value;
  field.blur();
});

subscribe("time selection summary", updateField);
