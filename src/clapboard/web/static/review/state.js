// State of the review view, and its change events. Times are seconds from the recording's first message.
// An interval is any object with `start_s` and `end_s`.

import { $, clamp } from "../dom.js";
import { sortTakes } from "./sorting.js";

const MIN_VIEW_DURATION_S = 0.2;
const ZOOM_MARGIN_FRACTION = 0.1;

export const state = {
  // Each is {index, name, summary, error, checks, events}. `summary` is the server's RecordingSummary, once loaded.
  // `checks` maps the getIntervalKey() of each checked take to the server's TakeCheckJson, and `events`
  // maps it to the TakeEventsJson once that is needed.
  recordings: [],
  // The recording that the player, timeline and plots show.
  recording: null,
  // The playhead.
  time_s: 0,
  // The visible interval of the timeline.
  view: { start_s: 0, end_s: 1 },
  // Keys of the selected takes, in order of selection. Each is a listed take, so that no key edits a hidden one.
  selection: new Set(),
  // Intervals that idle segmentation proposes, or null while proposals are hidden.
  proposals: null,
  // The proposed subtasks of the selected takes, each {take, kind, start_s, end_s}, or null while they are hidden.
  // At most one kind of proposal is shown.
  boundaryProposals: null,
};

// Events, with the payload where there is one:
//   recordings           the list of recordings was loaded
//   recording            state.recording changed
//   summary, findings    a recording's summary or findings changed (the recording)
//   filter               the text of the filter box or the sort order changed
//   selection, proposals, view
//   time                 the playhead moved (time_s)
//   frame                the images and values of a time are on screen ({time_s, values})
const events = new EventTarget();
export const emit = (name, payload) => events.dispatchEvent(new CustomEvent(name, { detail: payload }));

/** Calls `listener` with the payload of each event in the space-separated `names`. */
export function subscribe(names, listener) {
  for (const name of names.split(" ")) events.addEventListener(name, (event) => listener(event.detail));
}

/** Stores a recording's summary. Each take gets its `recording` and a `key` that is unique across recordings. */
export function setSummary(recording, summary) {
  summary.takes.forEach((take) => Object.assign(take, { recording, key: `${recording.index}:${take.number}` }));
  const selectedTakes = getTakesInSelectionOrder();
  Object.assign(recording, { summary, error: null });
  state.selection = new Set(findSuccessors(selectedTakes).filter(matchesFilter).map((take) => take.key));
  emit("summary", recording);
}

/**
 * Returns what has become of `takes`, which may be from older summaries, and omits those that no longer exist.
 * An edit can renumber the added takes, so a take is identified by its overlap in time.
 */
export function findSuccessors(takes) {
  const findSuccessor = (take) => {
    const getOverlap = (other) => Math.min(take.end_s, other.end_s) - Math.max(take.start_s, other.start_s);
    const isSame = (other) => other.number === take.number && other.start_s === take.start_s;
    const candidates = take.recording.summary.takes.filter((other) => isSame(other) || getOverlap(other) > 0);
    return candidates.find(isSame) ?? candidates.sort((a, b) => getOverlap(b) - getOverlap(a))[0];
  };
  return [...new Set(takes.map(findSuccessor).filter(Boolean))];
}

export const containsTime = (interval, time_s) => interval.start_s <= time_s && time_s <= interval.end_s;
export const getDuration = (interval) => interval.end_s - interval.start_s;
export const getMidpoint = (interval) => (interval.start_s + interval.end_s) / 2;
export const getIntervalKey = (interval) => `${interval.start_s}-${interval.end_s}`;

export const getAllTakes = () => state.recordings.flatMap((recording) => recording.summary?.takes ?? []);
export const getSelectedTakes = () => getAllTakes().filter((take) => state.selection.has(take.key));
/** Returns the most recently selected take, or undefined. */
export const getCurrentTake = () => getAllTakes().find((take) => take.key === [...state.selection].at(-1));
export const getCheck = (take) => take.recording.checks.get(getIntervalKey(take));
export const getFindings = (take) => getCheck(take)?.findings ?? [];
export const countEpisodes = (takes) => takes.reduce((sum, take) => sum + take.episode_count, 0);

/** Returns {label, tone, isFlagged}: the badge that summarizes what export does with `take`. */
export function getTakeStatus(take) {
  if (take.episode_count) {
    if (take.exclusions.length) return { label: "partial", tone: "warn", isFlagged: true };
    if (getFindings(take).length) return { label: "warning", tone: "warn", isFlagged: true };
    return { label: take.outcome === "failed" ? "failed, kept" : "kept", tone: "good", isFlagged: false };
  }
  const [{ code }] = take.exclusions;
  const isIntended = ["discarded", "failed", "dropped"].includes(code);
  return { label: code.replace("_", " "), tone: isIntended ? "off" : "bad", isFlagged: !isIntended };
}

/** Returns whether every word of the filter box occurs in the take's task, recording, status or messages. */
export function matchesFilter(take) {
  const words = $("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return true;
  const messages = [...take.exclusions, ...getFindings(take)].map(({ message }) => message);
  const text = [take.task, take.recording.name, getTakeStatus(take).label, ...messages].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

export const getSortedTakes = () => sortTakes(getAllTakes(), getCheck);
export const getListedTakes = () => getSortedTakes().filter(matchesFilter);

function getTakesInSelectionOrder() {
  const takesByKey = new Map(getSelectedTakes().map((take) => [take.key, take]));
  return [...state.selection].map((key) => takesByKey.get(key));
}

/** Replaces the selection, and clears a filter that hides any of `takes`. The last of them becomes the current take. */
export function selectTakes(takes) {
  const currentTakes = findSuccessors(takes);
  state.selection = new Set(currentTakes.map((take) => take.key));
  if (!currentTakes.every(matchesFilter)) {
    $("filter").value = "";
    emit("filter");
  }
  emit("selection");
}

subscribe("filter findings", () => {
  const listedTakes = getTakesInSelectionOrder().filter(matchesFilter);
  if (listedTakes.length < state.selection.size) selectTakes(listedTakes);
});

/** Returns the interval that covers the current recording's data and all of its takes. */
export function getExtent() {
  const { summary } = state.recording;
  const start_s = Math.min(summary.start_s, summary.takes[0]?.start_s ?? Infinity);
  const end_s = Math.max(summary.end_s, summary.takes.at(-1)?.end_s ?? -Infinity, start_s + MIN_VIEW_DURATION_S);
  return { start_s, end_s };
}

/** Sets the visible interval, clamped to the recording's extent. */
export function setView(start_s, end_s) {
  const extent = getExtent();
  const duration_s = clamp(end_s - start_s, MIN_VIEW_DURATION_S, getDuration(extent));
  const clampedStart_s = clamp((start_s + end_s - duration_s) / 2, extent.start_s, extent.end_s - duration_s);
  state.view = { start_s: clampedStart_s, end_s: clampedStart_s + duration_s };
  emit("view");
}

/** Multiplies the view's duration by `factor`, keeping `anchor_s` at the same pixel. */
export function scaleView(factor, anchor_s = clamp(state.time_s, state.view.start_s, state.view.end_s)) {
  const { start_s, end_s } = state.view;
  if ((end_s - start_s) * factor < MIN_VIEW_DURATION_S) return;
  setView(anchor_s - (anchor_s - start_s) * factor, anchor_s + (end_s - anchor_s) * factor);
}

export function zoomToInterval(interval) {
  const margin_s = ZOOM_MARGIN_FRACTION * getDuration(interval);
  setView(interval.start_s - margin_s, interval.end_s + margin_s);
}
