// The playhead and the images at its time. All cameras and the joint values are updated together.

import { getImageBitmap, getJson, sendRequest } from "../api.js";
import { createCameraGrid } from "../camera_grid.js";
import { $, clamp, coalesceCalls, formatTime, sleep } from "../dom.js";
import {
  containsTime, emit, getCurrentTake, getDuration, getExtent, matchesFilter, selectTakes, setView, state, subscribe,
} from "./state.js";

const SPEEDS = [0.25, 0.5, 1, 2, 4, 8];
const MAX_CAMERA_COLUMNS = 3;
const SEEK_WAIT_TIMEOUT_MS = 250;
// Limits the jump after the browser has suspended animation frames, as it does in a background tab.
const MAX_PLAYBACK_STEP_MS = 1000;
// When the playhead leaves the view, the view scrolls to put it at this fraction of its width.
const PLAYHEAD_VIEW_FRACTION = 0.2;
let speed = 1;
let pendingSeek = null;
// Identifies the running playback loop; null while paused.
let playbackToken = null;
// Each is the summary's camera, plus {path, captureTimes_s, view, displayedIndex}. The first is the lead camera.
let cameras = [];

/** Returns the index of the element of the sorted `times_s` that is nearest to `time_s`. */
function findNearestIndex(times_s, time_s) {
  let [low, high] = [0, times_s.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((times_s[middle] + times_s[middle + 1]) / 2 < time_s) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Returns the lead camera's capture time nearest to `time_s`, as dataset rows do. Inside a gap, `time_s` is only clamped. */
export function snapToFrame(time_s) {
  const { start_s, end_s } = getExtent();
  const clamped_s = clamp(time_s, start_s, end_s);
  const [lead] = cameras;
  if (!lead) return clamped_s;
  const capture_s = lead.captureTimes_s[findNearestIndex(lead.captureTimes_s, clamped_s)];
  return Math.abs(capture_s - clamped_s) <= lead.dropout_timeout_s / 2 ? clamp(capture_s, start_s, end_s) : clamped_s;
}

/** Returns the cameras of `recording` with their capture times, for setCameras(). */
export async function loadCameras(recording) {
  const loadCamera = async (camera, index) => {
    const path = `recordings/${recording.index}/cameras/${index}`;
    return Object.assign(camera, { path, captureTimes_s: new Float64Array(await (await sendRequest(path)).arrayBuffer()) });
  };
  return Promise.all(recording.summary.cameras.map(loadCamera));
}

export function setCameras(loadedCameras) {
  const [lead] = loadedCameras;
  const features = loadedCameras.map((camera) => camera.feature);
  const views = createCameraGrid($("cameras"), features, MAX_CAMERA_COLUMNS, lead && lead.width / lead.height);
  views.forEach(({ detail }) => (detail.title = "This image's exposure time minus the playhead's time"));
  cameras = loadedCameras.map((camera, index) => Object.assign(camera, { view: views[index], displayedIndex: null }));
}

/** Fetches and decodes the image of `camera` at `time_s`, and returns a function that displays it. */
async function prepareImage(camera, time_s) {
  const { view, captureTimes_s } = camera;
  const frameIndex = findNearestIndex(captureTimes_s, time_s);
  const offset_ms = Math.round(1000 * (captureTimes_s[frameIndex] - time_s));
  const hasImage = Math.abs(offset_ms) <= (1000 * camera.dropout_timeout_s) / 2;
  let bitmap = null;
  let errorMessage = hasImage ? null : "No image at this time";
  if (hasImage && frameIndex !== camera.displayedIndex) {
    try {
      bitmap = await getImageBitmap(`${camera.path}/${frameIndex}`);
    } catch (error) {
      errorMessage = error instanceof DOMException ? "This image is corrupt" : error.message;
    }
  }
  return () => {
    if (bitmap) view.drawImage(bitmap);
    camera.displayedIndex = errorMessage ? null : frameIndex;
    view.setError(errorMessage);
    view.detail.textContent = errorMessage ? "" : `${offset_ms < 0 ? "−" : "+"}${Math.abs(offset_ms)} ms`;
  };
}

/** Displays the images and the values at the playhead, once all of them have arrived. */
const showFrame = coalesceCalls(async () => {
  const { recording, time_s } = state;
  const [values, ...displayCallbacks] = await Promise.all([
    getJson(`recordings/${recording.index}/values`, { time_s }).catch(() => ({})),
    ...cameras.map((camera) => prepareImage(camera, time_s)),
  ]);
  if (recording !== state.recording) return;
  displayCallbacks.forEach((displayImage) => displayImage());
  $("cameras").dataset.time = time_s;
  emit("frame", { time_s, values });
});

/** Pauses and moves the playhead. With `follow`, the view and the selection follow it. Resolves once it is displayed. */
export function seek(time_s, { follow = true } = {}) {
  stopPlayback();
  state.time_s = time_s;
  if (follow) followPlayhead();
  emit("time", time_s);
  pendingSeek = showFrame();
  return pendingSeek;
}

/** Resolves when a pending seek is displayed, or after SEEK_WAIT_TIMEOUT_MS. Lower-priority drawing awaits this. */
export async function waitForSeek() {
  // The view changes just before its seek starts, so read `pendingSeek` one microtask later.
  await null;
  await Promise.race([pendingSeek, sleep(SEEK_WAIT_TIMEOUT_MS)]);
}

/** Scrolls the view to the playhead, and selects the take under it unless several are selected or the filter hides it. */
function followPlayhead() {
  const { time_s, view, selection, recording } = state;
  if (!containsTime(view, time_s)) {
    const start_s = time_s - PLAYHEAD_VIEW_FRACTION * getDuration(view);
    setView(start_s, start_s + getDuration(view));
  }
  const takes = recording.summary.takes.filter((take) => containsTime(take, time_s));
  if (takes.length && selection.size <= 1 && !takes.some((take) => selection.has(take.key))) {
    selectTakes(takes.filter(matchesFilter).slice(0, 1));
  }
}

/** Moves by `frameCount` frames of the lead camera. Inside a gap, or without a camera, it steps at the rig's rate. */
export function stepFrames(frameCount) {
  const [lead] = cameras;
  const nominal_s = state.time_s + frameCount / state.recording.summary.fps;
  const capture_s = lead?.captureTimes_s[findNearestIndex(lead.captureTimes_s, state.time_s) + frameCount];
  seek(snapToFrame(lead && Math.abs(capture_s - nominal_s) <= lead.dropout_timeout_s ? capture_s : nominal_s));
}

function setPlaybackToken(token) {
  playbackToken = token;
  $("play").classList.toggle("playing", Boolean(token));
  $("play").ariaLabel = token ? "Pause" : "Play";
}

export const stopPlayback = () => setPlaybackToken(null);

/** Plays or pauses. Playback that starts inside the current take stops at its end. Frames are dropped to keep real time. */
export async function togglePlayback() {
  if (playbackToken) return stopPlayback();
  const take = getCurrentTake();
  const extent = getExtent();
  let time_s = state.time_s >= extent.end_s ? extent.start_s : state.time_s;
  const isInsideTake = take?.recording === state.recording && containsTime(take, time_s) && time_s < take.end_s;
  const end_s = isInsideTake ? take.end_s : extent.end_s;
  const token = Symbol("playback");
  setPlaybackToken(token);
  let previous_ms = performance.now();
  while (time_s < end_s) {
    await new Promise(requestAnimationFrame);
    if (playbackToken !== token) return;
    const now_ms = performance.now();
    time_s += Math.min(now_ms - previous_ms, MAX_PLAYBACK_STEP_MS) * (speed / 1000);
    previous_ms = now_ms;
    const frame_s = time_s < end_s ? Math.min(snapToFrame(time_s), end_s) : end_s;
    if (frame_s === state.time_s) continue;
    state.time_s = frame_s;
    followPlayhead();
    await showFrame();
  }
  if (playbackToken === token) stopPlayback();
}

/** Moves `step` entries through SPEEDS. With `wrap`, the fastest is followed by the slowest. */
export function changeSpeed(step, { wrap = false } = {}) {
  const index = SPEEDS.indexOf(speed) + step;
  speed = SPEEDS[wrap ? index % SPEEDS.length : clamp(index, 0, SPEEDS.length - 1)];
  $("speed").textContent = `${speed}×`;
}

subscribe("frame", ({ time_s }) => time_s === state.time_s && emit("time", time_s));
subscribe("time", (time_s) => {
  $("current-time").textContent = formatTime(time_s);
  $("duration").textContent = `of ${formatTime(getExtent().end_s)}`;
});
