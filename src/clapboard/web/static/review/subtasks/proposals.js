// Proposes subtask boundaries in the selected takes, from gripper events and pauses, and accepts them.

import { RequestError } from "../../api.js";
import { $, coalesceCalls, formatCount, showToast } from "../../dom.js";
import { requireSuccessors, saveChanges } from "../edits.js";
import { seek } from "../player.js";
import { emit, getIntervalKey, getSelectedTakes, state, subscribe } from "../state.js";
import { addSubtask, buildInsertionChanges, getSteps, loadTakeEvents, suggestName } from "./edits.js";
import { focusSubtaskField } from "./name_field.js";

// A subtask that starts this close to a proposal already marks its event.
const MIN_BOUNDARY_DISTANCE_S = 0.5;

const hasEvents = (take) => take.recording.events.has(getIntervalKey(take));

/** Returns the proposals of `take`, whose events must be loaded. Each lasts until the next proposal or subtask. */
function listProposals(take) {
  const subtaskStarts_s = take.subtasks.map(({ start_s }) => start_s);
  const boundaries = take.recording.events.get(getIntervalKey(take)).boundaries
    .filter(({ time_s }) => subtaskStarts_s.every((start_s) => Math.abs(start_s - time_s) >= MIN_BOUNDARY_DISTANCE_S));
  return boundaries.map(({ time_s, kind }, index) => {
    const end_s = Math.min(boundaries[index + 1]?.time_s ?? take.end_s, ...subtaskStarts_s.filter((start_s) => start_s > time_s));
    return { take, kind, start_s: time_s, end_s };
  });
}

/**
 * Returns the {start_s, name} to insert for all proposals of `take`. They are named by the task's steps, or numbered if it
 * has none. Returns null if the result would not be exactly those steps, since the names would then be guesses.
 */
function nameProposals(take) {
  const steps = getSteps(take);
  const existing = take.subtasks.length ? take.subtasks : [{ start_s: take.start_s, name: "" }];
  const starts = [...existing, ...listProposals(take).map(({ start_s }) => ({ start_s, name: "" }))].sort((a, b) => a.start_s - b.start_s);
  const matchesSteps = starts.length === steps.length && starts.every(({ name }, index) => !name || name === steps[index]);
  if (steps.length && !matchesSteps) return null;
  // An interval that the user left unlabeled stays so.
  return starts.flatMap((start, index) =>
    take.subtasks.includes(start) ? [] : [{ start_s: start.start_s, name: steps[index] ?? `step ${index + 1}` }]);
}

/** Describes `takes`, for each of which nameProposals() returns null. */
function formatMismatch([{ number, recording }, ...others]) {
  const subject = [`take ${number}`, state.recordings.length > 1 && `of ${recording.name}`, others.length && `and ${others.length} more`];
  return `In ${subject.filter(Boolean).join(" ")}, the proposals do not match the task's steps; accept them one at a time.`;
}

function formatSummary(takes) {
  if (!takes.length) return "Select takes to propose subtask boundaries for.";
  if (!takes.every(hasEvents)) return "Finding gripper events and pauses…";
  const proposingTakes = takes.filter((take) => listProposals(take).length);
  if (!proposingTakes.length) return "No unmarked gripper event or pause in the selected takes.";
  const mismatchedTakes = proposingTakes.filter((take) => !nameProposals(take));
  const counts = `${formatCount(state.boundaryProposals.length, "subtask")} proposed in ${formatCount(proposingTakes.length, "take")}.`;
  if (mismatchedTakes.length) return `${counts} ${formatMismatch(mismatchedTakes)}`;
  return proposingTakes.every((take) => getSteps(take).length) ? counts : `${counts} The rig lists no steps, so accepting all numbers them.`;
}

function updateProposals() {
  if (!state.boundaryProposals) return;
  const takes = getSelectedTakes();
  state.boundaryProposals = takes.filter(hasEvents).flatMap(listProposals);
  $("proposal-summary").textContent = formatSummary(takes);
  emit("proposals");
}

const loadMissingEvents = coalesceCalls(async () => {
  for (const take of getSelectedTakes()) if (state.boundaryProposals) await loadTakeEvents(take);
  updateProposals();
});

function refreshProposals() {
  if (!state.boundaryProposals) return;
  updateProposals();
  if (!getSelectedTakes().every(hasEvents)) loadMissingEvents();
}

export function toggleBoundaryProposals() {
  Object.assign(state, { proposals: null, boundaryProposals: state.boundaryProposals ? null : [] });
  emit("proposals");
  refreshProposals();
}

/** Starts the next step at `proposal`, or asks for a name if there is no such step. */
export function acceptBoundary(proposal) {
  if (!proposal) return showToast("Move the playhead inside a proposed subtask.");
  const { take, start_s } = proposal;
  const name = suggestName(take, start_s);
  seek(start_s);
  if (name) addSubtask(take, start_s, name);
  else focusSubtaskField({ isNew: true });
}

/** Accepts the proposals of the selected takes as one undo step, and reports the takes that it skips. */
export function acceptAllBoundaries() {
  const selectedTakes = getSelectedTakes();
  if (!selectedTakes.length) return showToast("Select a take first.");
  let skippedTakes;
  const buildChanges = async () => {
    const takes = requireSuccessors(selectedTakes);
    for (const take of takes) await loadTakeEvents(take);
    const entries = takes.filter((take) => listProposals(take).length).map((take) => [take, nameProposals(take)]);
    const namedEntries = entries.filter(([, starts]) => starts);
    skippedTakes = entries.filter(([, starts]) => !starts).map(([take]) => take);
    if (!namedEntries.length) throw new RequestError(entries.length ? formatMismatch(skippedTakes) : "The selected takes have no proposals.");
    return buildInsertionChanges(namedEntries);
  };
  saveChanges(buildChanges, () => skippedTakes.length && showToast(formatMismatch(skippedTakes)));
}

subscribe("selection summary", refreshProposals);
