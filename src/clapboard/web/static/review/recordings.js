// Loads recordings and navigates among their takes. Further recordings and all findings load in the background.

import { getJson } from "../api.js";
import { coalesceCalls, showToast } from "../dom.js";
import { loadCameras, seek, setCameras, stopPlayback } from "./player.js";
import {
  containsTime, emit, getAllTakes, getCurrentTake, getDuration, getExtent, getIntervalKey, getListedTakes, getMidpoint,
  getSelectedTakes, getSortedTakes, getTakeStatus, matchesFilter, selectTakes, setSummary, setView, state, subscribe,
  zoomToInterval,
} from "./state.js";

const INITIAL_VIEW_DURATION_S = 90;
// A "findings" event redraws every take of its recording, so one event per take would delay seeks.
const FINDINGS_EVENT_PERIOD_MS = 1000;
let requestedRecording = null;

/** Fetches the summary of `recording`, and stores it if its revision or its dropped takes changed. */
export async function loadSummary(recording) {
  const previous = recording.summary;
  const summary = await getJson(`recordings/${recording.index}`);
  // If an edit replaced the summary during the request, that summary is the newer one.
  if (recording.summary !== previous) return;
  const getVersion = ({ revision, takes }) => [revision, ...takes.map((take) => take.episode_count)].join();
  if (recording.error || !previous || getVersion(summary) !== getVersion(previous)) setSummary(recording, summary);
}

/** Makes `recording` the displayed one. Returns false if another was requested while it loaded. */
export async function showRecording(recording) {
  requestedRecording = recording;
  if (recording === state.recording) return true;
  await loadSummary(recording);
  const cameras = await loadCameras(recording);
  if (requestedRecording !== recording) return false;
  stopPlayback();
  setCameras(cameras);
  Object.assign(state, { recording, proposals: null, time_s: recording.summary.start_s });
  emit("recording");
  const { start_s } = getExtent();
  setView(start_s, start_s + INITIAL_VIEW_DURATION_S);
  return true;
}

/** Displays `recording` at its first listed take, or at its start if it has none. */
export async function goToRecording(recording) {
  if (!(await showRecording(recording))) return;
  const firstTake = recording.summary.takes.find(matchesFilter);
  if (firstTake) return goToTake(firstTake);
  selectTakes([]);
  await seek(recording.summary.start_s);
}

/** Selects `take` together with `otherTakes`, scrolls it into view and seeks to its start. */
export async function goToTake(take, otherTakes = []) {
  selectTakes([...otherTakes.filter((other) => other !== take), take]);
  if (!(await showRecording(take.recording))) return;
  const viewDuration_s = getDuration(state.view);
  if (getDuration(take) > viewDuration_s) zoomToInterval(take);
  else if (!containsTime(state.view, take.start_s) || !containsTime(state.view, take.end_s)) {
    setView(getMidpoint(take) - viewDuration_s / 2, getMidpoint(take) + viewDuration_s / 2);
  }
  await seek(take.start_s, { follow: false });
}

/** Returns the listed takes after the current one (`direction` 1) or before it (-1), nearest first. */
function getTakesInDirection(direction) {
  const takes = getSortedTakes();
  // An edit that makes the filter hide the current take also deselects it, but leaves the playhead there.
  const index = takes.indexOf(getCurrentTake() ?? state.recording.summary.takes.find((take) => containsTime(take, state.time_s)));
  return (direction > 0 ? takes.slice(index + 1) : takes.slice(0, Math.max(index, 0)).reverse()).filter(matchesFilter);
}

/** With `extend`, the take is added to the selection instead of replacing it. */
export function goToAdjacentTake(direction, { extend = false } = {}) {
  const take = getTakesInDirection(direction)[0] ?? (getCurrentTake() ? undefined : getListedTakes().at(-1));
  if (take) goToTake(take, extend ? getSelectedTakes() : []);
}

export function goToFlaggedTake() {
  const take = [...getTakesInDirection(1), ...getListedTakes()].find((candidate) => getTakeStatus(candidate).isFlagged);
  if (take) goToTake(take);
  else showToast("No take is flagged.");
}

/** Returns the accepted takes whose findings have not been loaded for their current boundaries. */
export function getUncheckedTakes() {
  return getAllTakes().filter((take) => take.episode_count > 0 && !take.recording.checks.has(getIntervalKey(take)));
}

/** Returns the findings and the jerk of a take. An error response becomes a finding, so that the take is flagged. */
function loadCheck({ recording, start_s, end_s }) {
  return getJson(`recordings/${recording.index}/findings`, { start_s, end_s }).catch((error) => {
    if (!error.status) throw error;
    const message = `The take could not be checked. ${error.message}`;
    return { findings: [{ start_s, end_s, severity: "warning", message, advice: "" }], jerk: null };
  });
}

/** Loads the findings of all unchecked takes, selected takes first. */
const checkTakes = coalesceCalls(async () => {
  const changedRecordings = new Set();
  let lastEvent_ms = 0;
  for (let takes = getUncheckedTakes(); takes.length; takes = getUncheckedTakes()) {
    const take = takes.find((candidate) => state.selection.has(candidate.key)) ?? takes[0];
    take.recording.checks.set(getIntervalKey(take), await loadCheck(take));
    changedRecordings.add(take.recording);
    const isEventDue = performance.now() - lastEvent_ms > FINDINGS_EVENT_PERIOD_MS;
    if (isEventDue || state.selection.has(take.key) || !getUncheckedTakes().length) {
      changedRecordings.forEach((recording) => emit("findings", recording));
      changedRecordings.clear();
      lastEvent_ms = performance.now();
    }
  }
});

/** Like loadSummary(), but stores an error response in `recording.error`. */
export async function tryLoadSummary(recording) {
  try {
    await loadSummary(recording);
  } catch (error) {
    if (!error.status) throw error;
    recording.error = error.message;
    emit("summary", recording);
  }
}

export async function loadFirstRecording() {
  const names = await getJson("recordings");
  state.recordings = names.map((name, index) => ({ index, name, checks: new Map(), events: new Map() }));
  emit("recordings");
  await goToRecording(state.recordings[0]);
}

/** Loads the other recordings' summaries, then starts checking takes. */
export async function loadRemainingRecordings() {
  for (const recording of state.recordings.slice(1)) await tryLoadSummary(recording);
  subscribe("summary", checkTakes);
  checkTakes();
}

// Another tab may have edited the recording.
addEventListener("focus", () => state.recording && loadSummary(state.recording));
