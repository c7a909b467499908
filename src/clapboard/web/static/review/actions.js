// Every user action with its shortcuts. Buttons refer to an action by `data-action`; the help dialog lists the groups.

import { $ } from "../dom.js";
import * as edits from "./edits.js";
import { openExportDialog } from "./export.js";
import { changeSpeed, seek, snapToFrame, stepFrames, togglePlayback } from "./player.js";
import { goToAdjacentTake, goToFlaggedTake } from "./recordings.js";
import { containsTime, getCurrentTake, getExtent, getListedTakes, scaleView, selectTakes, state, zoomToInterval } from "./state.js";
import { focusSubtaskField } from "./subtasks/name_field.js";
import { acceptAllBoundaries, acceptBoundary, toggleBoundaryProposals } from "./subtasks/proposals.js";
import * as subtasks from "./subtasks/edits.js";

const defineAction = (keys, description, run) => ({ keys, description, run });
const setOutcome = (outcome) => edits.editTakes({ kind: "label", outcome });
const seekBy = (offset_s) => seek(snapToFrame(state.time_s + offset_s));

/** Returns the current take if it is in the displayed recording, and otherwise the recording's extent. */
function getFocusedInterval() {
  const take = getCurrentTake();
  return take?.recording === state.recording ? take : getExtent();
}

function focusInput(id) {
  $(id).focus();
  $(id).select();
}

/** Selects every take that matches the filter, without changing the current take. */
function selectListedTakes() {
  const [takes, current] = [getListedTakes(), getCurrentTake()];
  selectTakes([...takes.filter((take) => take !== current), ...takes.filter((take) => take === current)]);
}

/** Returns the proposed takes or subtasks that the timeline shows. */
const getShownProposals = () => state.proposals ?? state.boundaryProposals?.filter(({ take }) => take.recording === state.recording) ?? [];

function goToNextProposal() {
  const next = getShownProposals().find((proposal) => proposal.start_s > state.time_s) ?? getShownProposals()[0];
  if (next) seek(next.start_s);
}

const toggleProposals = () => (state.proposals ? edits.setProposals(null) : edits.loadProposals());
const acceptAllProposals = () => (state.boundaryProposals ? acceptAllBoundaries() : edits.acceptProposals(state.proposals ?? []));

function acceptProposalAtPlayhead() {
  const proposals = getShownProposals().filter((proposal) => containsTime(proposal, state.time_s));
  if (state.boundaryProposals) acceptBoundary(proposals.at(-1));
  else edits.acceptProposals(proposals);
}

export const REVIEW_ACTIONS = {
  Playback: {
    togglePlayback: defineAction(["Space"], "Play or pause", togglePlayback),
    stepBackward: defineAction(["←"], "Previous frame", () => stepFrames(-1)),
    stepForward: defineAction(["→"], "Next frame", () => stepFrames(1)),
    skipBackward: defineAction(["Shift+←"], "Back one second", () => seekBy(-1)),
    skipForward: defineAction(["Shift+→"], "Forward one second", () => seekBy(1)),
    seekToStart: defineAction(["Home"], "Go to the take's start", () => seek(getFocusedInterval().start_s)),
    seekToEnd: defineAction(["End"], "Go to the take's end", () => seek(getFocusedInterval().end_s)),
    decreaseSpeed: defineAction(["["], "Slower", () => changeSpeed(-1)),
    increaseSpeed: defineAction(["]"], "Faster", () => changeSpeed(1)),
    cycleSpeed: defineAction([], "Speed", () => changeSpeed(1, { wrap: true })),
  },
  Zoom: {
    zoomIn: defineAction(["+", "="], "In", () => scaleView(0.5)),
    zoomOut: defineAction(["-"], "Out", () => scaleView(2)),
    zoomToTake: defineAction(["V"], "To the take", () => zoomToInterval(getFocusedInterval())),
    zoomToRecording: defineAction(["0"], "To the entire recording", () => zoomToInterval(getExtent())),
  },
  Select: {
    selectPrevious: defineAction(["↑"], "Previous take", () => goToAdjacentTake(-1)),
    selectNext: defineAction(["↓"], "Next take", () => goToAdjacentTake(1)),
    extendToPrevious: defineAction(["Shift+↑"], "Add the previous take", () => goToAdjacentTake(-1, { extend: true })),
    extendToNext: defineAction(["Shift+↓"], "Add the next take", () => goToAdjacentTake(1, { extend: true })),
    selectFlagged: defineAction(["N"], "Next flagged take", goToFlaggedTake),
    focusFilter: defineAction(["/"], "Filter the list", () => focusInput("filter")),
    selectAll: defineAction(["Ctrl+A"], "All listed takes", selectListedTakes),
    selectCurrent: defineAction(["Escape"], "Only the current take", () => selectTakes([getCurrentTake()].filter(Boolean))),
  },
  "Label the selected takes": {
    editTask: defineAction(["T"], "Edit the task", () => focusInput("task")),
    markSuccess: defineAction(["G"], "Success", () => setOutcome("success")),
    markFailed: defineAction(["F"], "Failed", () => setOutcome("failed")),
    discardTakes: defineAction(["D", "Delete"], "Discard", () => setOutcome("discarded")),
    restoreTakes: defineAction(["R"], "Restore", () => edits.editTakes({ kind: "restore" })),
    revertTakes: defineAction(["Backspace"], "Revert their edits", () => edits.editTakes({ kind: "revert" })),
  },
  "Edit at the playhead": {
    setStart: defineAction(["I"], "Start the take here", () => edits.moveBoundaryToPlayhead("start_s")),
    setEnd: defineAction(["O"], "End the take here", () => edits.moveBoundaryToPlayhead("end_s")),
    splitTake: defineAction(["S"], "Split the take", edits.splitTakeAtPlayhead),
    addTake: defineAction(["A"], "Add a take", edits.addTakeAtPlayhead),
  },
  Subtasks: {
    addSubtask: defineAction(["B"], "Start a subtask here", () => focusSubtaskField({ isNew: true })),
    renameSubtask: defineAction(["Shift+T"], "Rename this subtask", () => focusSubtaskField({ isNew: false })),
    moveSubtask: defineAction(["M"], "Move the nearest boundary here", subtasks.moveNearestBoundary),
    deleteSubtask: defineAction(["X"], "Delete this subtask", subtasks.deleteSubtaskAtPlayhead),
    goToPreviousSubtask: defineAction([","], "Previous boundary", () => subtasks.goToAdjacentBoundary(-1)),
    goToNextSubtask: defineAction(["."], "Next boundary", () => subtasks.goToAdjacentBoundary(1)),
    copySubtasks: defineAction(["C"], "Copy the take's subtasks", subtasks.copySubtasks),
    pasteSubtasks: defineAction(["Shift+C"], "Paste into the selected takes", subtasks.pasteSubtasks),
  },
  Proposals: {
    toggleProposals: defineAction(["P"], "Propose takes from motion", toggleProposals),
    toggleBoundaryProposals: defineAction(["Shift+B"], "Propose subtask boundaries", toggleBoundaryProposals),
    goToProposal: defineAction(["Shift+P"], "Next proposal", goToNextProposal),
    acceptProposal: defineAction(["Y"], "Accept this proposal", acceptProposalAtPlayhead),
    acceptAllProposals: defineAction(["Shift+Y"], "Accept all proposals", acceptAllProposals),
  },
  "History and export": {
    undo: defineAction(["Z", "Ctrl+Z"], "Undo", edits.undo),
    redo: defineAction(["Shift+Z", "Ctrl+Shift+Z"], "Redo", edits.redo),
    openExport: defineAction(["E"], "Export", openExportDialog),
  },
};
