// Joint plots, drawn on one canvas. Columns with the same name share a lane, and each lane has its own vertical scale.

import { getJson } from "../api.js";
import { $, clamp, coalesceCalls, createElement } from "../dom.js";
import { waitForSeek } from "./player.js";
import { getDuration, state, subscribe } from "./state.js";

// The number of --plot-N colors in page.css.
const COLOR_COUNT = 4;
const LINE_WIDTH_PX = 1.4;
// A lane spans at least this fraction of the column's range over the recording, so that noise at rest looks flat.
const MIN_RANGE_FRACTION = 0.1;
const LANE_MARGIN_FRACTION = 0.12;
const MIN_LANE_HEIGHT_PX = 27;
const MAX_LANE_HEIGHT_PX = 72;
// The lanes share at most this fraction of the window's height. They scroll if they do not fit at their minimum height.
const PLOTS_HEIGHT_FRACTION = 0.33;
// Browsers do not draw on a canvas with a longer side.
const MAX_CANVAS_SIDE_PX = 16384;

// Column name -> {index, recordingRange, readouts}. A readout shows one feature's value at the playhead.
let lanes = new Map();
let laneHeight_px = MAX_LANE_HEIGHT_PX;
const legendHint = createElement("em");
let features = [];
let playheadValues = {};
// The view and the recording that the canvas shows.
let drawnView = null;
let drawnRecording = null;

const getColorVariable = (feature) => `--plot-${features.indexOf(feature) % COLOR_COUNT}`;

function createColoredElement(tag, feature) {
  const element = createElement(tag);
  element.style.color = `var(${getColorVariable(feature)})`;
  return element;
}

/** Returns a Map from each column name to its {min, max} over `allSeries`. */
function computeRanges(allSeries) {
  const ranges = new Map();
  for (const { names, values } of allSeries) {
    names.forEach((name, index) => {
      const { min, max } = ranges.get(name) ?? { min: Infinity, max: -Infinity };
      ranges.set(name, { min: Math.min(min, ...values[index]), max: Math.max(max, ...values[index]) });
    });
  }
  return ranges;
}

/** Builds the lanes, their labels and the legend from `allSeries`, which covers the entire recording. */
function createLanes(allSeries) {
  features = [...new Set(allSeries.map(({ feature }) => feature))];
  lanes = new Map([...computeRanges(allSeries)].map(([name, recordingRange], index) => [name, { index, recordingRange, readouts: [] }]));
  for (const { feature, names, columns } of allSeries) {
    names.forEach((name, index) => {
      lanes.get(name).readouts.push({ feature, column: columns[index], element: createColoredElement("span", feature) });
    });
  }
  const labels = [...lanes].map(([name, { readouts }]) => {
    const output = createElement("output", "", ...readouts.map(({ element }) => element));
    return createElement("div", "", Object.assign(createElement("span", "truncate", name), { title: name }), output);
  });
  $("joints").replaceChildren(...labels);
  $("legend").replaceChildren(
    ...features.map((feature) => createElement("span", "", createColoredElement("i", feature), feature)),
    legendHint,
  );
  updateReadouts();
}

/** Fits the lanes into the height that the window leaves for them, and says so if some remain out of view. */
function fitLanes() {
  const plots = $("plots");
  const setTotalHeight = (height_px) => {
    laneHeight_px = Math.floor(clamp(height_px / lanes.size, MIN_LANE_HEIGHT_PX, MAX_LANE_HEIGHT_PX));
    plots.style.setProperty("--lane-height", `${laneHeight_px}px`);
  };
  // The first call requests the preferred height, and the second adopts what the layout grants.
  setTotalHeight(PLOTS_HEIGHT_FRACTION * innerHeight);
  setTotalHeight(plots.clientHeight);
  const hiddenCount = lanes.size - Math.floor((plots.clientHeight + 1) / laneHeight_px);
  legendHint.textContent = hiddenCount > 0 ? `Scroll the names for ${hiddenCount} more.` : "The wheel zooms; with Shift it pans.";
}

function updateReadouts() {
  for (const { feature, column, element } of [...lanes.values()].flatMap((lane) => lane.readouts)) {
    // After a switch of recordings, the lanes and the values briefly belong to different rigs.
    const value = feature in playheadValues ? playheadValues[feature][column] : undefined;
    element.textContent = value?.toFixed(Math.abs(value) < 10 ? 3 : 1).replace("-", "−") ?? "";
  }
}

/** Returns a function from a value to its y coordinate in `lane`, which centers `visibleRange`. */
function createVerticalScale({ index, recordingRange }, { min, max }) {
  const range = Math.max(max - min, MIN_RANGE_FRACTION * (recordingRange.max - recordingRange.min)) || 1;
  const pixelsPerUnit = (laneHeight_px * (1 - 2 * LANE_MARGIN_FRACTION)) / range;
  return (value) => (index + 0.5) * laneHeight_px - (value - (min + max) / 2) * pixelsPerUnit;
}

/** Strokes one column. The line is interrupted before each of `breakIndexes`; `isStepped` holds each value until the next. */
function strokeLine(context, xs, ys, breakIndexes, isStepped) {
  context.beginPath();
  xs.forEach((x, index) => {
    if (index === 0 || breakIndexes.has(index)) return context.moveTo(x, ys[index]);
    if (isStepped) context.lineTo(x, ys[index - 1]);
    context.lineTo(x, ys[index]);
  });
  context.stroke();
}

function drawSeries(allSeries, view, width_px) {
  const canvas = $("plot");
  const height_px = lanes.size * laneHeight_px;
  const scale = Math.min(devicePixelRatio, MAX_CANVAS_SIDE_PX / Math.max(width_px, height_px));
  // Setting the size also clears the canvas.
  Object.assign(canvas, { width: Math.round(width_px * scale), height: Math.round(height_px * scale) });
  const context = Object.assign(canvas.getContext("2d"), { lineWidth: LINE_WIDTH_PX, lineJoin: "bevel" });
  context.scale(scale, scale);
  const visibleRanges = computeRanges(allSeries);
  const style = getComputedStyle(canvas);
  // Reversed, so that the first feature is drawn on top.
  for (const { feature, names, times_s, values, break_indexes, is_stepped } of allSeries.toReversed()) {
    context.strokeStyle = style.getPropertyValue(getColorVariable(feature));
    const xs = times_s.map((time_s) => ((time_s - view.start_s) / getDuration(view)) * width_px);
    const breakIndexes = new Set(break_indexes);
    names.forEach((name, index) => {
      const ys = values[index].map(createVerticalScale(lanes.get(name), visibleRanges.get(name)));
      strokeLine(context, xs, ys, breakIndexes, is_stepped);
    });
  }
}

/** Shifts and scales the drawn canvas to the current view, until the data for that view arrives. */
function transformCanvas() {
  if (!drawnView) return;
  const duration_s = getDuration(state.view);
  const shiftPercent = (100 * (drawnView.start_s - state.view.start_s)) / duration_s;
  $("plot").style.transform = `translateX(${shiftPercent}%) scaleX(${getDuration(drawnView) / duration_s})`;
}

const updatePlots = coalesceCalls(async () => {
  await waitForSeek();
  const { recording, view } = state;
  const width_px = $("plot-lane").clientWidth;
  if (!recording || !width_px) return;
  const loadSeries = ({ start_s, end_s }, width) => getJson(`recordings/${recording.index}/series`, { start_s, end_s, width });
  // One pixel of the entire recording gives each column's minimum and maximum.
  const [visibleSeries, recordingSeries] = await Promise.all([
    loadSeries(view, width_px),
    recording !== drawnRecording && loadSeries(recording.summary, 1),
  ]);
  if (recording !== state.recording) return;
  if (recordingSeries) createLanes(recordingSeries);
  drawnRecording = recording;
  if (!lanes.size) return;
  fitLanes();
  drawSeries(visibleSeries, view, width_px);
  drawnView = view;
  $("plot").hidden = false;
  transformCanvas();
});

subscribe("view", () => {
  transformCanvas();
  updatePlots();
});
subscribe("recording", () => ($("plot").hidden = true));
subscribe("frame", ({ values }) => {
  playheadValues = values;
  updateReadouts();
});
const resizeObserver = new ResizeObserver(() => drawnView && updatePlots());
for (const id of ["player", "tracks", "plots"]) resizeObserver.observe($(id));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", updatePlots);
