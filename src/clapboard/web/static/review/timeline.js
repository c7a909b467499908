// The timeline: an overview, a ruler, and lanes for takes, subtasks, proposals, gaps and findings, with their pointer handling.

import { $, clamp, createElement, formatTime } from "../dom.js";
import { addTake, moveBoundary } from "./edits.js";
import { seek, snapToFrame } from "./player.js";
import {
  containsTime, getCurrentTake, getDuration, getExtent, getFindings, getMidpoint, getSelectedTakes, getTakeStatus,
  scaleView, selectTakes, setView, state, subscribe,
} from "./state.js";
import { moveSubtask } from "./subtasks/edits.js";
import { focusSubtaskField } from "./subtasks/name_field.js";

const TICK_STEPS_S = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600];
const MIN_TICK_SPACING_PX = 70;
const DRAG_THRESHOLD_PX = 4;
// Blocks extend this fraction of the view beyond its edges, which hides their borders and handles there.
const OVERFLOW_FRACTION = 0.02;
const WHEEL_LINE_HEIGHT_PX = 30;
// A wheel movement of this size zooms by a factor of e.
const WHEEL_ZOOM_SCALE_PX = 400;
// The interval being dragged, as {source, start_s, end_s}. `source` is the take, subtask or proposal; a new take has none.
let dragPreview = null;

const getViewFraction = (time_s, view = state.view) => (time_s - view.start_s) / getDuration(view);
const isVisible = (interval) => interval.end_s >= state.view.start_s && interval.start_s <= state.view.end_s;
const applyDragPreview = (interval) => (dragPreview?.source === interval ? dragPreview : interval);

/** Returns the time under the pointer, where the width of `lane` covers `view`. */
function getPointerTime(event, lane = $("ruler"), view = state.view) {
  const box = lane.getBoundingClientRect();
  return view.start_s + ((event.clientX - box.left) / box.width) * getDuration(view);
}

/** Sets the left edge and the width of `element` to cover `interval`, and returns the element. */
function positionElement(element, interval, view = state.view) {
  const [left, right] = [interval.start_s, interval.end_s].map(
    (time_s) => 100 * clamp(getViewFraction(time_s, view), -OVERFLOW_FRACTION, 1 + OVERFLOW_FRACTION),
  );
  Object.assign(element.style, { left: `${left}%`, width: `${right - left}%` });
  return element;
}

/** Returns a labeled block for a take, a subtask or a proposal, with a drag handle at each of `boundaries`. */
function renderBlock(interval, className, label, boundaries = ["start_s", "end_s"]) {
  const handles = boundaries.map((boundary) => Object.assign(createElement("div", `handle ${boundary}`), { boundary }));
  const block = createElement("div", `block ${className}`, createElement("span", "truncate", label), ...handles);
  return positionElement(Object.assign(block, { interval, title: label }), applyDragPreview(interval));
}

/** Returns a thin block for a gap or a finding. */
function renderMarker(marker, tone) {
  return positionElement(Object.assign(createElement("div", `block ${tone}`), { title: marker.message }), marker);
}

function drawRuler() {
  const { start_s, end_s } = state.view;
  const minStep_s = ((end_s - start_s) * MIN_TICK_SPACING_PX) / Math.max($("ruler").clientWidth, MIN_TICK_SPACING_PX);
  const step_s = TICK_STEPS_S.find((candidate_s) => candidate_s >= minStep_s) ?? minStep_s;
  const decimals = step_s < 0.1 ? 2 : step_s < 1 ? 1 : 0;
  const ticks = [];
  for (let index = Math.ceil(start_s / step_s); index * step_s < end_s; index += 1) {
    const tick = createElement("div", "", formatTime(index * step_s, decimals));
    tick.style.left = `${100 * getViewFraction(index * step_s)}%`;
    ticks.push(tick);
  }
  $("ruler").replaceChildren(...ticks);
}

function drawTakeLane() {
  const blocks = state.recording.summary.takes.filter(isVisible).map((take) => {
    const className = getTakeStatus(take).tone + (state.selection.has(take.key) ? " selected" : "");
    return renderBlock(take, className, `${take.number} · ${take.task ?? "no task"}`);
  });
  if (dragPreview && !dragPreview.source) blocks.push(renderBlock(dragPreview, "proposed", "New take"));
  $("take-lane").replaceChildren(...blocks);

  const currentTake = getCurrentTake();
  $("take-highlight").hidden = currentTake?.recording !== state.recording;
  if (currentTake) positionElement($("take-highlight"), applyDragPreview(currentTake));
}

function renderSubtasks(take) {
  return take.subtasks.map((subtask, index) => {
    const next = take.subtasks[index + 1];
    const className = (subtask.name ? "subtask" : "off") + (state.selection.has(take.key) ? " editable" : "");
    const block = renderBlock(subtask, className, subtask.name || "Unlabeled", next ? ["start_s", "end_s"] : ["start_s"]);
    // A subtask ends where the next one starts, also while that is being dragged.
    if (next && dragPreview?.source === next) positionElement(block, { start_s: subtask.start_s, end_s: dragPreview.start_s });
    return block;
  });
}

function drawSubtaskLane() {
  const takes = state.recording.summary.takes.filter((take) => take.subtasks.length);
  $("subtask-row").hidden = !takes.length;
  $("subtask-lane").replaceChildren(...takes.filter(isVisible).flatMap(renderSubtasks));
}

function drawProposalLane() {
  $("proposal-row").hidden = $("proposal-tools").hidden = !state.proposals && !state.boundaryProposals;
  $("rest-label").hidden = !state.proposals;
  $("propose").ariaPressed = Boolean(state.proposals);
  $("propose-boundaries").ariaPressed = Boolean(state.boundaryProposals);
  const proposals = (state.proposals ?? []).filter(isVisible);
  const boundaries = (state.boundaryProposals ?? []).filter((proposal) => proposal.take.recording === state.recording && isVisible(proposal));
  $("proposal-lane").replaceChildren(
    ...proposals.map((proposal) => renderBlock(proposal, "proposed", `${getDuration(proposal).toFixed(1)} s`)),
    ...boundaries.map((proposal) => renderBlock(proposal, "proposed boundary", proposal.kind, [])),
  );
}

function drawFindingLane() {
  const { takes, gaps } = state.recording.summary;
  const findings = takes.flatMap(getFindings).filter(isVisible);
  $("finding-lane").replaceChildren(
    ...findings.map((finding) => renderMarker(finding, finding.severity === "warning" ? "warn" : "bad")),
    ...gaps.filter(isVisible).map((gap) => renderMarker(gap, "bad")),
  );
}

function drawLanes() {
  drawTakeLane();
  drawSubtaskLane();
  drawProposalLane();
  drawFindingLane();
}

function drawOverview() {
  const extent = getExtent();
  const bars = state.recording.summary.takes.map((take) => positionElement(createElement("div", getTakeStatus(take).tone), take, extent));
  $("overview-takes").replaceChildren(...bars);
}

function drawPlayhead() {
  $("playhead").style.left = `${100 * clamp(getViewFraction(state.time_s), -1, 2)}%`;
}

function drawView() {
  drawRuler();
  drawLanes();
  drawPlayhead();
  positionElement($("window"), state.view, getExtent());
}

/** Captures the pointer of `downEvent`. Calls `onDrag` for each move beyond DRAG_THRESHOLD_PX, and `onRelease` at the end. */
function trackPointer(downEvent, onDrag, onRelease) {
  const [surface, controller] = [$("tracks"), new AbortController()];
  const addListener = (name, listener) => surface.addEventListener(name, listener, { signal: controller.signal });
  let isDragging = false;
  surface.setPointerCapture(downEvent.pointerId);
  addListener("pointermove", (event) => {
    isDragging ||= Math.abs(event.clientX - downEvent.clientX) >= DRAG_THRESHOLD_PX;
    if (isDragging) onDrag(event);
  });
  addListener("pointerup", () => onRelease?.());
  addListener("lostpointercapture", () => {
    controller.abort();
    if (!dragPreview) return;
    dragPreview = null;
    drawLanes();
  });
}

/** Returns [min_s, max_s]: the free range around `time_s` between the sorted `intervals`. */
function findFreeRange(intervals, time_s) {
  const extent = getExtent();
  const previous = intervals.findLast((interval) => interval.end_s <= time_s);
  const next = intervals.find((interval) => interval.start_s >= time_s);
  return [previous?.end_s ?? extent.start_s, next?.start_s ?? extent.end_s];
}

const findMovementRange = (interval, siblings) => findFreeRange(siblings.filter((other) => other !== interval), getMidpoint(interval));

/** Drags one `boundary` of `interval` within [min_s, max_s]. Calls `onMoved` with its final time if it changed. */
function dragBoundary(downEvent, interval, boundary, [min_s, max_s], onMoved) {
  const rowPeriod_s = 1 / state.recording.summary.fps;
  const limits = boundary === "start_s" ? [min_s, interval.end_s - rowPeriod_s] : [interval.start_s + rowPeriod_s, max_s];
  const pointerOffset_s = interval[boundary] - getPointerTime(downEvent);
  let time_s = interval[boundary];
  seek(time_s, { follow: false });
  const onDrag = (event) => {
    time_s = clamp(snapToFrame(getPointerTime(event) + pointerOffset_s), ...limits);
    dragPreview = { source: interval, start_s: interval.start_s, end_s: interval.end_s, [boundary]: time_s };
    drawLanes();
    seek(time_s, { follow: false });
  };
  trackPointer(downEvent, onDrag, () => time_s !== interval[boundary] && onMoved(time_s));
}

/** Selects the take of `subtask`, and drags its `boundary`, or else the playhead. */
function dragInSubtaskLane(downEvent, subtask, boundary) {
  const time_s = getPointerTime(downEvent);
  const take = state.recording.summary.takes.find((other) => (subtask ? other.subtasks.includes(subtask) : containsTime(other, time_s)));
  if (take) selectTakes([take]);
  if (!boundary) return dragPlayhead(downEvent);
  const index = take.subtasks.indexOf(subtask) + (boundary === "end_s" ? 1 : 0);
  const moved = take.subtasks[index];
  const min_s = index ? take.subtasks[index - 1].start_s + 1 / state.recording.summary.fps : take.start_s;
  dragBoundary(downEvent, moved, "start_s", [min_s, take.end_s], (start_s) => moveSubtask(take, moved, start_s));
}

function dragNewTake(downEvent) {
  const freeRange = findFreeRange(state.recording.summary.takes, getPointerTime(downEvent));
  const getBoundaryTime = (event) => clamp(snapToFrame(getPointerTime(event)), ...freeRange);
  const anchor_s = getBoundaryTime(downEvent);
  seek(anchor_s, { follow: false });
  const onDrag = (event) => {
    const time_s = getBoundaryTime(event);
    dragPreview = { start_s: Math.min(anchor_s, time_s), end_s: Math.max(anchor_s, time_s) };
    drawLanes();
    seek(time_s, { follow: false });
  };
  trackPointer(downEvent, onDrag, () => dragPreview && addTake(dragPreview.start_s, dragPreview.end_s));
}

function dragPlayhead(downEvent) {
  const onDrag = (event) => seek(snapToFrame(clamp(getPointerTime(event), state.view.start_s, state.view.end_s)));
  onDrag(downEvent);
  trackPointer(downEvent, onDrag);
}

/** Centers the view and the playhead on the pointer as it moves over the overview. */
function dragViewWindow(downEvent) {
  const halfDuration_s = getDuration(state.view) / 2;
  const onDrag = (event) => {
    const time_s = getPointerTime(event, $("overview"), getExtent());
    setView(time_s - halfDuration_s, time_s + halfDuration_s);
    seek(snapToFrame(time_s));
  };
  onDrag(downEvent);
  trackPointer(downEvent, onDrag);
}

$("tracks").addEventListener("pointerdown", (event) => {
  const lane = event.target.closest(".lane, #overview");
  if (event.button || !lane || !state.recording) return;
  // The task field saves on blur, which must happen before the selection changes.
  document.activeElement.blur();
  const { boundary } = event.target;
  const interval = event.target.closest(".block")?.interval;
  if (lane === $("overview")) dragViewWindow(event);
  else if (lane === $("subtask-lane")) dragInSubtaskLane(event, interval, boundary);
  else if (lane === $("proposal-lane") && boundary) {
    dragBoundary(event, interval, boundary, findMovementRange(interval, state.proposals), (time_s) => (interval[boundary] = time_s));
  } else if (lane !== $("take-lane")) dragPlayhead(event);
  else if (!interval) dragNewTake(event);
  else if (event.shiftKey || event.ctrlKey || event.metaKey) selectTakes([...getSelectedTakes(), interval]);
  else {
    selectTakes([interval]);
    const range = findMovementRange(interval, state.recording.summary.takes);
    if (boundary) dragBoundary(event, interval, boundary, range, (time_s) => moveBoundary(interval, boundary, time_s));
    else dragPlayhead(event);
  }
});

// Not "dblclick", which a block that is redrawn on the press does not get. Pointer capture makes #tracks the target.
$("tracks").addEventListener("mouseup", ({ button, detail: clickCount, clientX, clientY }) => {
  const isInLane = document.elementFromPoint(clientX, clientY)?.closest("#subtask-lane");
  if (!button && clickCount === 2 && isInLane) focusSubtaskField({ isNew: false });
});

$("tracks").addEventListener(
  "wheel",
  (event) => {
    if (!event.target.closest(".lane, #overview") || !state.recording) return;
    event.preventDefault();
    const { start_s, end_s } = state.view;
    const [x_px, y_px] = [event.deltaX, event.deltaY].map((delta) => (event.deltaMode ? WHEEL_LINE_HEIGHT_PX * delta : delta));
    if (event.shiftKey || Math.abs(x_px) > Math.abs(y_px)) {
      const shift_s = ((x_px || y_px) * (end_s - start_s)) / $("ruler").clientWidth;
      setView(start_s + shift_s, end_s + shift_s);
    } else scaleView(Math.exp(y_px / WHEEL_ZOOM_SCALE_PX), getPointerTime(event));
  },
  { passive: false },
);

subscribe("view", drawView);
subscribe("time", drawPlayhead);
subscribe("recording", drawOverview);
subscribe("selection proposals", () => state.recording && drawLanes());
subscribe("summary findings", (recording) => {
  if (recording !== state.recording) return;
  drawOverview();
  drawLanes();
});
new ResizeObserver(() => state.recording && drawRuler()).observe($("ruler"));
