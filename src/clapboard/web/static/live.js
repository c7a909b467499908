// The live view. It polls only while it is visible, and the server subscribes to the cameras only while it is polled.

import { RequestError, getImageBitmap, getJson } from "./api.js";
import { createCameraGrid } from "./camera_grid.js";
import { $, coalesceCalls, sleep } from "./dom.js";
import { addReferenceOverlay } from "./reference_overlay.js";
import { showDisconnectedStation, showStation } from "./station_panels.js";

const POLL_PERIOD_MS = 66;
const RETRY_DELAY_MS = 500;
// A stalled connection or a suspended server never fails by itself, and would leave the last state on screen.
const REQUEST_TIMEOUT_MS = 2000;
const MAX_CAMERA_COLUMNS = 2;
// By feature key, in the server's order: {view, displayedImageId}.
let cameras = new Map();

const buildRequestOptions = () => ({ signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });

/** Rebuilds the grid unless it shows exactly `features`. A restarted server may have other cameras. */
function updateCameraGrid(features) {
  if (JSON.stringify(features) === JSON.stringify([...cameras.keys()])) return;
  const views = createCameraGrid($("live-cameras"), features, MAX_CAMERA_COLUMNS);
  views.forEach(({ figure }, index) => addReferenceOverlay(figure, features[index]));
  cameras = new Map(features.map((feature, index) => [feature, { view: views[index], displayedImageId: null }]));
}

function showCameraError({ view }, message) {
  view.setError(message);
  view.detail.textContent = "";
}

async function updateCamera({ feature, error, image_id, rate_hz }) {
  const camera = cameras.get(feature);
  const { view } = camera;
  if (error) return showCameraError(camera, error);
  if (image_id !== camera.displayedImageId) {
    try {
      view.drawImage(await getImageBitmap(`live/image?${new URLSearchParams({ feature })}`, buildRequestOptions()));
      camera.displayedImageId = image_id;
    } catch ({ message, status }) {
      return showCameraError(camera, status === 0 ? "Not connected" : message);
    }
  }
  view.setError(null);
  view.detail.textContent = `${view.canvas.width} × ${view.canvas.height} · ${Math.round(rate_hz)} Hz`;
}

/** Marks everything on screen as not current. */
function showDisconnected(headline, explanation) {
  cameras.forEach((camera) => showCameraError(camera, headline));
  showDisconnectedStation(headline, explanation);
}

async function refreshLiveView() {
  try {
    const status = await getJson("live", null, buildRequestOptions());
    updateCameraGrid(status.cameras.map(({ feature }) => feature));
    showStation(status);
    await Promise.all(status.cameras.map(updateCamera));
  } catch (error) {
    showDisconnected("Not connected", error.message);
    if (!(error instanceof RequestError)) reportError(error);
    await sleep(RETRY_DELAY_MS);
  }
}

/** Refreshes the live view until it or the browser tab is hidden. */
export const pollLiveView = coalesceCalls(async () => {
  while (!document.hidden && !$("live").hidden) await Promise.all([refreshLiveView(), sleep(POLL_PERIOD_MS)]);
  // This is what the user sees on returning, until the first response.
  showDisconnected("Connecting…", "");
});
document.addEventListener("visibilitychange", pollLiveView);
