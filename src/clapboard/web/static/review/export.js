// The export dialog. The export runs in the server, and continues if the dialog or the page is closed.

import { RequestError, getJson, postJson, sendRequest } from "../api.js";
import { $, coalesceCalls, createElement, formatCount, showToast, sleep } from "../dom.js";
import { waitForSaves } from "./edits.js";
import { tryLoadSummary } from "./recordings.js";
import { countEpisodes, getAllTakes, state } from "./state.js";

const POLL_PERIOD_MS = 250;
const COMMAND_LINE_OPTION = /(?<![\w-])--[a-z]/;
const { elements: fields } = $("export-form");
const OUTDATED_MESSAGE = "Takes have been edited since this export. Export again to apply those edits.";

/** Returns the equivalent command of an ended `job`, since its `messages` can name options that the dialog lacks. */
function renderTerminalHelp({ terminal_advice, command }, messages) {
  if (!command) return [];
  const summary = createElement("summary", "", "More options in a terminal");
  const details = createElement("details", "", summary, createElement("p", "", terminal_advice), createElement("pre", "", command));
  return [Object.assign(details, { open: messages.some((message) => COMMAND_LINE_OPTION.test(message)) })];
}

/** Returns the elements that describe `job`, the server's export status. */
function renderJob(job) {
  if (job.phase === "failed") return job.is_outdated ? [] : [createElement("p", "message bad", job.error), ...renderTerminalHelp(job, [job.error])];
  if (job.phase === "running") {
    const progressBar = createElement("progress");
    if (job.total_count) Object.assign(progressBar, { max: job.total_count, value: job.completed_count });
    return [createElement("p", "", `${job.stage}…`), progressBar];
  }
  if (job.phase !== "done") return [];
  const counts = `${formatCount(job.episode_count, "episode")} (${formatCount(job.row_count, "row")})`;
  const result = `${counts} to ${job.output_path}.`;
  if (job.is_outdated) return [createElement("p", "message warn", `The last export wrote ${result} ${OUTDATED_MESSAGE}`)];
  const renderCommand = (label, command) =>
    command ? [createElement("p", "muted", label), createElement("pre", "", command)] : [];
  return [
    createElement("p", "message good", `Exported ${result}`),
    ...job.changes.map((line) => createElement("p", "", line)),
    ...job.warnings.map((warning) => createElement("p", "message warn", warning)),
    ...renderTerminalHelp(job, [...job.changes, ...job.warnings]),
    ...renderCommand("To train on it:", job.training_command),
    ...renderCommand("To run the policy:", job.running_command),
  ];
}

function showJob(job) {
  const isRunning = job.phase === "running";
  $("export-status").replaceChildren(...renderJob(job));
  $("start-export").disabled = isRunning;
  $("cancel-export").hidden = !isRunning;
  $("export-button").textContent = isRunning ? "Exporting…" : "Export";
}

/** Shows the export's progress until it ends. */
const pollJob = coalesceCalls(async () => {
  let job = await getJson("export");
  while (job.phase === "running") {
    showJob(job);
    await sleep(POLL_PERIOD_MS);
    job = await getJson("export");
  }
  showJob(job);
  // The directory may have changed, and with it the dropped takes.
  updateExportSummary();
  if (!$("export").open) showToast(job.phase === "failed" ? job.error : "The export has finished.");
});

function formatExportSummary() {
  const unreadableNames = state.recordings.filter(({ error }) => error).map(({ name }) => name);
  if (unreadableNames.length) return `The episodes cannot be counted. See the list of takes for the error in ${unreadableNames.join(", ")}.`;
  const takes = getAllTakes();
  const countExcluded = (excludedCode) => takes.filter((take) => take.exclusions.some(({ code }) => code === excludedCode)).length;
  const [unlabeledCount, droppedCount] = ["no_task", "dropped"].map(countExcluded);
  if (unlabeledCount) {
    return `Give a task to ${formatCount(unlabeledCount, "take")} first: filter by "no task", then press Ctrl+A and T.`;
  }
  const excludedCount = takes.filter((take) => !take.episode_count).length;
  const counts = `${formatCount(countEpisodes(takes), "episode")}, with ${formatCount(excludedCount, "take")} excluded.`;
  return droppedCount ? `${counts} Another directory would also get ${formatCount(droppedCount, "dropped take")}.` : counts;
}

/** Counts the episodes once every recording has been read again, since another tab or program may have edited any. */
const updateExportSummary = coalesceCalls(async () => {
  $("export-summary").textContent = "Counting the episodes…";
  for (const recording of state.recordings) if ($("export").open) await tryLoadSummary(recording);
  $("export-summary").textContent = formatExportSummary();
});

export async function openExportDialog() {
  await waitForSaves();
  const job = await getJson("export");
  $("export-directory").textContent = `in ${job.parent_directory}`;
  fields.name.value = job.name;
  showJob(job);
  $("export").showModal();
  updateExportSummary();
  if (job.phase === "running") pollJob();
}

$("export-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const request = {
    name: fields.name.value,
    format: fields.format.value,
    validation_fraction: fields.validationPercent.value / 100,
    append: fields.append.checked,
  };
  try {
    showJob(await postJson("export", request));
    await pollJob();
  } catch (error) {
    showJob({ phase: "failed", error: error.message });
    if (!(error instanceof RequestError)) throw error;
  }
});
addEventListener("focus", async () => {
  if (!$("export").open) return;
  updateExportSummary();
  showJob(await getJson("export"));
});
$("cancel-export").addEventListener("click", () => sendRequest("export", { method: "DELETE" }));
