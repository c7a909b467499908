// The live view's side panels. They keep a recording's takes after its nodes have gone, and never show those as current.

import { $, capitalize, createElement, formatTime } from "./dom.js";

const STATE_TONES = { waiting: "warn", blocked: "bad", ready: "good", recording: "bad", stopped: "off" };
const TAKE_STATUS_TONES = { good: "good", redo: "bad", open: "warn", checking: "warn", unfinished: "bad" };
const PENDING_TAKE_STATUSES = ["open", "checking"];
// The last JSON messages of the console and the recorder about the current recording, or null.
let lastConsoleState = null;
let lastRecorderStatus = null;
// Whether the page has missed responses since `lastRecorderStatus`, and so possibly the recorder's final message.
let hasMissedResponses = false;
// Whether, in the last response, that recorder had closed its recording or no longer reported.
let hasRecorderEnded = false;

const renderRow = (name, ...cells) => createElement("div", "line", createElement("span", "name", name), ...cells);
const renderMessages = (texts, tone) => texts.map((text) => createElement("p", `message ${tone}`, text));
const renderHeadline = (text, tone) => createElement("p", `state ${tone}`, text);
const renderExplanation = (text) => text && createElement("p", "muted", text);

/** Returns false if all `children` are falsy, so that an empty panel is skipped. */
function renderPanel(title, ...children) {
  return children.some(Boolean) && createElement("section", "", title && createElement("h2", "", title), ...children);
}

function renderDiskRow(remaining_s) {
  return remaining_s !== null && renderRow("Disk space left", `${Math.floor(remaining_s / 60).toLocaleString("en")} min`);
}

/** `consoleState` has no subtask keys if release 0.1.0 published it. */
function renderSubtaskRow(consoleState) {
  if (!("subtask" in consoleState && consoleState.subtask)) return false;
  const { subtask, step_number, step_count } = consoleState;
  return createElement("p", "", `${step_number ? `Step ${step_number} of ${step_count}` : "Subtask"}: ${subtask}`);
}

function renderStreamRow({ topic, rate_hz, lost, ok }) {
  const badge = createElement("span", `badge ${ok ? "good" : "bad"}`, `${ok ? "" : "fault · "}${Math.round(rate_hz)} Hz`);
  return renderRow(topic, lost > 0 && `${lost} lost`, badge);
}

/** Unless `isCurrent`, a take that was open or being checked has an unknown result. */
function renderTakeRow({ number, task, duration_s, verdict: status, reason }, isCurrent) {
  const isUnknown = !isCurrent && PENDING_TAKE_STATUSES.includes(status);
  const badge = createElement("span", `badge ${TAKE_STATUS_TONES[status] ?? "off"}`, isUnknown ? "unknown" : status);
  const duration = status !== "open" && createElement("small", "muted", `${duration_s.toFixed(1)} s`);
  return createElement("div", "", renderRow(`${number} · ${task || "no task"}`, duration, badge), renderExplanation(reason));
}

function renderTakesPanel(isCurrent) {
  const takes = lastConsoleState?.takes ?? [];
  return renderPanel(isCurrent ? "Takes" : "Takes, as last reported", ...takes.toReversed().map((take) => renderTakeRow(take, isCurrent)));
}

/** `consoleState` is the JSON message that the console publishes. */
function renderConsolePanels(consoleState) {
  const { state, task, kept, target, notice, alerts } = consoleState;
  const title = state === "recording" ? `● Recording ${formatTime(consoleState.elapsed_s ?? 0, 0)}` : capitalize(state);
  return [
    renderPanel(
      "",
      // The console's "stopped" covers a crash too, which only its alert distinguishes.
      renderHeadline(state === "stopped" ? "Not recording" : title, alerts.length ? "bad" : (STATE_TONES[state] ?? "off")),
      createElement("p", task ? "" : "muted", task || "No task yet"),
      state === "recording" && renderSubtaskRow(consoleState),
      ...renderMessages(alerts, "bad"),
      ...renderMessages(consoleState.warnings, "warn"),
      renderExplanation(notice),
      renderRow("Takes kept", target ? `${kept} of ${target}` : `${kept}`),
      ...Object.entries(consoleState.arms).map(([arm, mode]) => renderRow(arm, mode)),
      renderDiskRow(consoleState.disk_seconds_left),
    ),
    state !== "stopped" && renderPanel("Streams", ...consoleState.streams.map(renderStreamRow)),
  ];
}

/** `status` is the JSON message of a running recorder. It is shown when no console reports. */
function renderRecorderPanels(status) {
  const warnings = lastConsoleState ? ["The console does not report, so takes are not checked. `clapboard console` starts another."] : [];
  const headline = renderHeadline("Recorder running", status.trouble.length ? "bad" : warnings.length ? "warn" : "good");
  const messages = [...renderMessages(status.trouble, "bad"), ...renderMessages(warnings, "warn")];
  const countRows = Object.entries(status.written).map(([topic, count]) => renderRow(topic, count.toLocaleString("en")));
  return [renderPanel("", headline, ...messages, renderDiskRow(status.disk_seconds_left)), renderPanel("Messages written", ...countRows)];
}

/** Describes a recorder that has closed its recording or no longer reports. `status` is its last message. */
function renderEndedRecorderPanel({ recording: wasRecording, trouble, folder }) {
  if (!wasRecording && !trouble.length) {
    return renderPanel("", renderHeadline("Stopped", "off"), renderExplanation(`The recording is saved in ${folder}.`));
  }
  if (!wasRecording) return renderPanel("", renderHeadline("Recorder failed", "bad"), ...renderMessages(trouble, "bad"));
  if (hasMissedResponses) {
    const explanation = "It has not reported since this page was hidden or disconnected. If it has ended, its terminal says why.";
    return renderPanel("", renderHeadline("No recorder", "warn"), renderExplanation(explanation));
  }
  const alert = `It has crashed or hangs, and has not closed ${folder}. Nothing is being recorded. See its terminal.`;
  return renderPanel("", renderHeadline("Recorder not responding", "bad"), ...renderMessages([alert], "bad"));
}

/** Replaces the panels only if they changed, which preserves the user's text selection. */
function replacePanels(...panels) {
  const [elements, { children }] = [panels.filter(Boolean), $("station")];
  const isUnchanged = elements.length === children.length && elements.every((element, index) => element.isEqualNode(children[index]));
  if (!isUnchanged) $("station").replaceChildren(...elements);
}

/** Stores the messages that are not null, and discards the other node's if it concerns an earlier recording. */
function storeMessages(consoleState, recorder) {
  // A closed recorder's status is served until the next recorder reports, which its console may do first.
  const directory = (!recorder?.recording && consoleState?.folder) || recorder?.folder;
  const retainCurrent = (message) => (!directory || !message?.folder || message.folder === directory ? message : null);
  lastConsoleState = retainCurrent(consoleState ?? lastConsoleState);
  lastRecorderStatus = retainCurrent(recorder ?? lastRecorderStatus);
  if (recorder) hasMissedResponses = false;
}

/** Shows the server's LiveStatus. The recorder decides whether anything is recorded, since the console lags behind it. */
export function showStation({ console: consoleState, recorder, errors }) {
  storeMessages(consoleState, recorder);
  const isConsoleCurrent = consoleState !== null && consoleState === lastConsoleState;
  hasRecorderEnded = lastRecorderStatus !== null && !recorder?.recording;
  let panels;
  if (hasRecorderEnded) panels = [renderEndedRecorderPanel(lastRecorderStatus)];
  else if (isConsoleCurrent) panels = renderConsolePanels(consoleState);
  else if (recorder?.recording) panels = renderRecorderPanels(recorder);
  else panels = [renderPanel("", renderHeadline("No recorder", "off"), renderExplanation("Nothing is being recorded in this namespace."))];
  replacePanels(renderPanel("", ...renderMessages(errors, "warn")), ...panels, renderTakesPanel(isConsoleCurrent && !hasRecorderEnded));
}

/** Shows `headline` in place of the station's state. An end of the recording that the page has observed remains true. */
export function showDisconnectedStation(headline, explanation) {
  hasMissedResponses ||= !hasRecorderEnded;
  const endPanel = hasRecorderEnded && renderEndedRecorderPanel(lastRecorderStatus);
  const connectionPanel = endPanel
    ? renderPanel(headline, renderExplanation("This page cannot show whether another recording has started."))
    : renderPanel("", renderHeadline(headline, "warn"), renderExplanation(explanation));
  replacePanels(endPanel, connectionPanel, renderTakesPanel(false));
}
