// Edits, undo and redo. User actions are saved one at a time, in order, each entirely or not at all.

import { RequestError, getJson, postJson } from "../api.js";
import { $, formatCount, showToast, sleep } from "../dom.js";
import { seek, snapToFrame } from "./player.js";
import { showRecording, tryLoadSummary } from "./recordings.js";
import {
  containsTime, emit, findSuccessors, getCurrentTake, getIntervalKey, getMidpoint, getSelectedTakes, selectTakes, setSummary,
  state, subscribe,
} from "./state.js";

const NEW_TAKE_DURATION_S = 5;
const HTTP_CONFLICT = 409;
const RETRY_DELAY_MS = 500;
const UNCONFIRMED_MESSAGE = "The server does not respond. The last change is sent again until it does, and editing is paused.";
// A stack entry is one user action: a {recording, revision, edit} that reverts it, for each recording that it changed.
const stacks = { undo: [], redo: [] };
// The proposals that the server did not accept.
const skippedProposals = new WeakSet();
let saveQueue = Promise.resolve();
let pendingCount = 0;
let hasUnsavedAction = false;
let isRetrying = false;

/** Resolves when every queued edit has been saved or rejected. */
export const waitForSaves = () => saveQueue;

function showSaveStatus(textContent, isError = false) {
  Object.assign($("save-status"), { textContent }).classList.toggle("bad", isError);
}

/** Runs `operation` after those already queued, and shows the save status. */
function enqueueSave(operation) {
  // The user cannot know whether the last change was applied, so this one may be meant as its repetition.
  if (isRetrying) return showToast(UNCONFIRMED_MESSAGE);
  if (!pendingCount) hasUnsavedAction = false;
  pendingCount += 1;
  showSaveStatus("Saving…");
  const handleError = (error) => {
    hasUnsavedAction = true;
    showToast(error.message);
    if (!(error instanceof RequestError)) reportError(error);
    emit("summary", state.recording);
  };
  saveQueue = saveQueue.then(operation).catch(handleError).finally(() => {
    pendingCount -= 1;
    if (!pendingCount) showSaveStatus(hasUnsavedAction ? "Not saved" : "Saved", hasUnsavedAction);
    updateHistoryButtons();
  });
}

/** Posts `changes` until the server responds. It applies a `request_id` once, so a lost response is harmless. */
async function postUntilConfirmed(changes) {
  const request = { request_id: crypto.getRandomValues(new Uint32Array(4)).join("-"), changes };
  try {
    for (;;) {
      try {
        return await postJson("edits", request);
      } catch (error) {
        if (error.status !== 0) throw error;
      }
      isRetrying = true;
      showSaveStatus("Not connected", true);
      showToast(UNCONFIRMED_MESSAGE);
      await sleep(RETRY_DELAY_MS);
    }
  } finally {
    if (isRetrying) $("toast").hidden = true;
    isRetrying = false;
  }
}

/** Saves every {recording, edit, revision} of `changes` or none, and pushes the entry that reverts them onto `stack`. */
async function postChanges(changes, stack) {
  const requests = changes.map(({ recording, edit, revision = recording.summary.revision }) => ({ recording: recording.index, revision, edit }));
  const summaries = await postUntilConfirmed(requests).catch(async (error) => {
    if (error.status === HTTP_CONFLICT) for (const { recording } of changes) await tryLoadSummary(recording);
    throw error;
  });
  const inverseChanges = changes
    .map(({ recording }, index) => ({ recording, revision: summaries[index].revision, edit: { kind: "checkout", revision: requests[index].revision } }))
    .filter(({ revision, edit }) => revision !== edit.revision);
  if (inverseChanges.length) stack.push(inverseChanges);
  changes.forEach(({ recording }, index) => setSummary(recording, summaries[index]));
}

/** Saves the result of `buildChanges` as one undo step, then calls `onSaved`. Earlier edits are saved before that call. */
export function saveChanges(buildChanges, onSaved) {
  enqueueSave(async () => {
    const undoCount = stacks.undo.length;
    await postChanges(await buildChanges(), stacks.undo);
    if (stacks.undo.length > undoCount) stacks.redo.length = 0;
    onSaved?.();
  });
}

/** Applies the top entry of `sourceStack`, and pushes its inverse onto `inverseStack`. */
function applyHistoryEntry(sourceStack, inverseStack) {
  if (!sourceStack.length && !pendingCount) return;
  enqueueSave(async () => {
    const changes = sourceStack.pop();
    if (!changes) return;
    await postChanges(changes, inverseStack).catch((error) => {
      // After a conflict the entry can never apply. After any other failure, such as a full disk, it can.
      if (error.status !== HTTP_CONFLICT) sourceStack.push(changes);
      throw error;
    });
    // Display an affected recording, so that the user sees what changed.
    if (!changes.some(({ recording }) => recording === state.recording)) showChangedRecording(changes[0].recording);
  });
}

async function showChangedRecording(recording) {
  if (!(await showRecording(recording))) return;
  selectTakes([]);
  seek(state.time_s);
}

export const undo = () => applyHistoryEntry(stacks.undo, stacks.redo);
export const redo = () => applyHistoryEntry(stacks.redo, stacks.undo);

function updateHistoryButtons() {
  for (const [name, stack] of Object.entries(stacks)) {
    document.querySelector(`[data-action=${name}]`).disabled = !stack.length;
  }
}
updateHistoryButtons();
addEventListener("beforeunload", (event) => pendingCount && event.preventDefault());

/** Returns the current versions of `takes`. Throws if an edit that was saved in the meantime has removed them all. */
export function requireSuccessors(takes) {
  const successors = findSuccessors(takes);
  if (!successors.length) throw new RequestError("That take no longer exists.", HTTP_CONFLICT);
  return successors;
}

/** Returns a change that applies `edit` to the current versions of `takes`, for each of their recordings. */
export function buildTakeChanges(edit, takes) {
  return [...Map.groupBy(requireSuccessors(takes), (take) => take.recording)].map(([recording, recordingTakes]) => ({
    recording,
    edit: { ...edit, takes: recordingTakes.map((take) => take.number) },
  }));
}

/** Applies `edit` to `takes`, which may belong to several recordings, as one undo step. */
export function editTakes(edit, takes = getSelectedTakes()) {
  if (!takes.length) return showToast("Select a take first.");
  saveChanges(() => buildTakeChanges(edit, takes));
}

/** Applies `edit`, whose kind has a single `take`, to that take. */
export function editTake(edit, take, onSaved) {
  saveChanges(() => [{ recording: take.recording, edit: { ...edit, take: requireSuccessors([take])[0].number } }], onSaved);
}

/** `boundary` is "start_s" or "end_s". */
export const moveBoundary = (take, boundary, time_s) => editTake({ kind: "move", [boundary]: time_s }, take);

export function moveBoundaryToPlayhead(boundary) {
  const take = getCurrentTake();
  if (take?.recording === state.recording) moveBoundary(take, boundary, state.time_s);
  else showToast("Select a take first.");
}

function selectTakeAt(recording, time_s) {
  if (recording !== state.recording) return;
  selectTakes(recording.summary.takes.filter((take) => containsTime(take, time_s)).slice(-1));
}

export function splitTakeAtPlayhead() {
  const { recording, time_s } = state;
  const take = recording.summary.takes.find((candidate) => containsTime(candidate, time_s));
  if (!take) return showToast("Move the playhead inside the take to split.");
  editTake({ kind: "split", time_s }, take, () => selectTakeAt(recording, time_s));
}

/** Adds a take to the current recording, with the task of the preceding take. */
export function addTake(start_s, end_s) {
  const { recording } = state;
  const task = recording.summary.takes.findLast((take) => take.start_s < start_s)?.task?.slice(0, $("task").maxLength);
  const edit = { kind: "add", start_s, end_s, task };
  saveChanges(() => [{ recording, edit }], () => selectTakeAt(recording, getMidpoint(edit)));
}

export function addTakeAtPlayhead() {
  const { recording, time_s } = state;
  const nextTake = recording.summary.takes.find((take) => take.end_s > time_s);
  if (nextTake?.start_s <= time_s) return showToast("Move the playhead between takes, or split this take.");
  addTake(time_s, Math.min(snapToFrame(time_s + NEW_TAKE_DURATION_S), nextTake?.start_s ?? Infinity));
}

/** Shows the takes that idle segmentation finds. Without `rest_s`, the rig's value applies. */
export async function loadProposals(rest_s) {
  const { recording } = state;
  const response = await getJson(`recordings/${recording.index}/proposals`, rest_s && { rest_s });
  if (recording !== state.recording) return;
  $("rest").value = response.rest_s;
  setProposals(response.intervals);
}

export function setProposals(proposals) {
  state.proposals = proposals;
  if (proposals) state.boundaryProposals = null;
  emit("proposals");
}

/** Warns if a proposal covers several takes: accepting it would give them one label, even the failed and discarded. */
function updateProposalSummary() {
  const { proposals } = state;
  if (!proposals) return;
  const findCoveredTakes = (proposal) => state.recording.summary.takes.filter((take) => containsTime(proposal, getMidpoint(take)));
  const mergedCount = proposals.map(findCoveredTakes).filter((takes) => takes.length > 1).flat().length;
  const skippedCount = proposals.filter((proposal) => skippedProposals.has(proposal)).length;
  let advice = "Drag a boundary to adjust it.";
  if (skippedCount) advice = formatSkippedMessage(skippedCount);
  else if (mergedCount) advice = `Accepting would merge ${mergedCount} takes; try a shorter rest.`;
  $("proposal-summary").textContent = `${formatCount(proposals.length, "take")} found from motion. ${advice}`;
}

const formatSkippedMessage = (count) =>
  `Skipped ${formatCount(count, "proposal")} over a take whose boundaries you set. Revert that take to replace it.`;

/** Adds a take for each of `proposals`. Those that the server skips remain in their lane, and are reported. */
export function acceptProposals(proposals) {
  if (!proposals.length) return showToast("Move the playhead inside a proposed take.");
  const { recording } = state;
  const edit = { kind: "accept", intervals_s: proposals.map(({ start_s, end_s }) => [start_s, end_s]) };
  let previousKeys;
  const buildChanges = () => {
    previousKeys = new Set(recording.summary.takes.map(getIntervalKey));
    return [{ recording, edit }];
  };
  saveChanges(buildChanges, () => {
    const newTakes = recording.summary.takes.filter((take) => take.is_corrected && !previousKeys.has(getIntervalKey(take)));
    const accepted = proposals.filter((proposal) => newTakes.some((take) => containsTime(proposal, getMidpoint(take))));
    const skipped = proposals.filter((proposal) => !accepted.includes(proposal));
    skipped.forEach((proposal) => skippedProposals.add(proposal));
    if (skipped.length) showToast(formatSkippedMessage(skipped.length));
    const remaining = state.proposals?.filter((proposal) => !accepted.includes(proposal));
    setProposals(remaining?.length ? remaining : null);
    if (accepted.length) selectTakeAt(recording, getMidpoint(accepted[0]));
  });
}

subscribe("proposals summary", updateProposalSummary);
$("rest").addEventListener("change", (event) => {
  event.target.blur();
  loadProposals(event.target.value);
});
