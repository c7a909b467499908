// Finds, adds, moves, renames, deletes and copies subtasks. Each edit is one undo step.

import { RequestError, getJson } from "../../api.js";
import { formatCount, showToast } from "../../dom.js";
import { buildTakeChanges, requireSuccessors, saveChanges, waitForSaves } from "../edits.js";
import { seek } from "../player.js";
import { containsTime, getCurrentTake, getIntervalKey, getMidpoint, getSelectedTakes, state } from "../state.js";

// A boundary is stored on the recorder's clock, so it can return slightly later than the frame that it was set on.
const TIME_TOLERANCE_S = 1e-6;
export const NO_TAKE_MESSAGE = "Move the playhead inside a selected take.";
// The take whose subtasks were copied, as it was at that time.
let copiedTake = null;

export const getSteps = (take) => take.recording.summary.task_steps.find(({ task }) => task === take.task)?.steps ?? [];
export const findSubtask = (take, time_s) => take.subtasks.findLast((subtask) => subtask.start_s <= time_s + TIME_TOLERANCE_S);

/** Returns the selected take that contains the playhead, or undefined. */
export function findTakeAtPlayhead() {
  return state.recording?.summary.takes.findLast((take) => state.selection.has(take.key) && containsTime(take, state.time_s));
}

/** Returns the server's TakeEventsJson for `take`, which is cached by the take's boundaries. */
export async function loadTakeEvents(take) {
  const { recording, start_s, end_s } = take;
  const key = getIntervalKey(take);
  if (!recording.events.has(key)) recording.events.set(key, await getJson(`recordings/${recording.index}/events`, { start_s, end_s }));
  return recording.events.get(key);
}

/** Returns `time_s`, or the start of its subtask or take if that is less than a row earlier and would be left without rows. */
export function resolveStartTime(take, time_s) {
  const { start_s } = findSubtask(take, time_s) ?? take;
  return time_s - start_s < 0.9 / take.recording.summary.fps ? start_s : time_s;
}

/** Returns the step that a subtask starting at `start_s` probably is, or "" if the rig lists no further one. */
export function suggestName(take, start_s) {
  const steps = getSteps(take);
  const current = findSubtask(take, start_s);
  if (current?.name && current.start_s === start_s) return current.name;
  if (!current) return steps[start_s > take.start_s ? 1 : 0] ?? "";
  const previous = take.subtasks.findLast((subtask) => subtask.start_s < start_s && steps.includes(subtask.name));
  const step = steps[steps.indexOf(previous?.name) + 1] ?? "";
  return take.subtasks.some(({ name }) => name === step) ? "" : step;
}

/** Returns one change per recording for `entries`, each of which is [take, the {start_s, name} to insert into it]. */
export function buildInsertionChanges(entries) {
  return [...Map.groupBy(entries, ([take]) => take.recording)].map(([recording, group]) => ({
    recording,
    edit: { kind: "add_subtasks", subtasks_by_take: Object.fromEntries(group.map(([take, starts]) => [take.number, starts])) },
  }));
}

/** Starts the subtask `name` at `start_s`. As with the pedal, the second step in a take without subtasks implies the first. */
export function addSubtask(take, start_s, name) {
  saveChanges(() => {
    const [current] = requireSuccessors([take]);
    const [firstStep, secondStep] = getSteps(current);
    const impliedStarts = !current.subtasks.length && name === secondStep ? [{ start_s: current.start_s, name: firstStep }] : [];
    return buildInsertionChanges([[current, [...impliedStarts, { start_s, name }]]]);
  });
}

/** Applies `edit` to the subtask at `time_s`. Its index is resolved after the edits that are queued before this one. */
function editSubtask(edit, take, time_s) {
  saveChanges(() => {
    const [current] = requireSuccessors([take]);
    const subtask = findSubtask(current, time_s);
    if (!subtask) throw new RequestError("That subtask no longer exists.");
    return [{ recording: current.recording, edit: { ...edit, take: current.number, index: subtask.index } }];
  });
}

export const moveSubtask = (take, subtask, start_s) => editSubtask({ kind: "move_subtask", start_s }, take, getMidpoint(subtask));
export const renameSubtask = (take, time_s, name) => editSubtask({ kind: "rename_subtask", name }, take, time_s);

export function deleteSubtaskAtPlayhead() {
  const take = findTakeAtPlayhead();
  if (take?.subtasks.length) editSubtask({ kind: "delete_subtask" }, take, state.time_s);
  else showToast("Move the playhead inside a subtask of a selected take.");
}

export function moveNearestBoundary() {
  const take = findTakeAtPlayhead();
  if (!take) return showToast(NO_TAKE_MESSAGE);
  const getDistance = (subtask) => Math.abs(subtask.start_s - state.time_s);
  const [nearest] = take.subtasks.slice(1).sort((a, b) => getDistance(a) - getDistance(b));
  if (nearest) moveSubtask(take, nearest, state.time_s);
  else showToast("This take has no boundary between subtasks. Press B to start a subtask here.");
}

/** Seeks to the start of the next subtask of the recording (`direction` 1) or the previous one (-1). */
export function goToAdjacentBoundary(direction) {
  const starts_s = state.recording.summary.takes.flatMap((take) => take.subtasks.map(({ start_s }) => start_s));
  const candidates_s = starts_s.filter((start_s) => direction * (start_s - state.time_s) > TIME_TOLERANCE_S);
  if (candidates_s.length) seek(candidates_s.at(direction > 0 ? 0 : -1));
}

export async function copySubtasks() {
  const take = getCurrentTake();
  if (!take) return showToast("Select a take first.");
  await waitForSaves();
  const [current] = requireSuccessors([take]);
  if (!current.subtasks.length) return showToast(`Take ${current.number} has no subtasks to copy.`);
  copiedTake = current;
  showToast(`Copied ${formatCount(current.subtasks.length, "subtask")}. Select other takes, and paste.`);
}

/** Replaces the subtasks of the selected takes, in any recording, with the copied ones. */
export function pasteSubtasks() {
  const takes = getSelectedTakes();
  if (!takes.length) return showToast("Select a take first.");
  saveChanges(async () => {
    if (!copiedTake) throw new RequestError("Copy the subtasks of a take first.");
    const { start_s, end_s } = copiedTake;
    const subtasks = copiedTake.subtasks.map(({ start_s, name }) => ({ start_s, name }));
    const { gripper_events_s } = await loadTakeEvents(copiedTake);
    return buildTakeChanges({ kind: "paste_subtasks", start_s, end_s, subtasks, gripper_events_s }, takes);
  });
}
