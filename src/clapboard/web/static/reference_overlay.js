// Blends a camera's reference view over its live image, so that a moved camera can be put back.

import { getImageBitmap } from "./api.js";
import { drawBitmap } from "./camera_grid.js";
import { createElement, showToast } from "./dom.js";

/** Adds the overlay of the camera `feature`, and the button that toggles it, to `figure`. */
export function addReferenceOverlay(figure, feature) {
  const canvas = createElement("canvas", "reference");
  const button = createElement("button", "", "Overlay reference");
  function setVisible(isVisible) {
    canvas.hidden = !isVisible;
    button.ariaPressed = isVisible;
  }
  button.addEventListener("click", async () => {
    if (!canvas.hidden) return setVisible(false);
    try {
      // Fetched each time, because the console can replace the reference.
      drawBitmap(canvas, await getImageBitmap(`live/reference?${new URLSearchParams({ feature })}`, { cache: "no-store" }));
      setVisible(true);
    } catch ({ message }) {
      showToast(message);
    }
  });
  setVisible(false);
  figure.querySelector("canvas").after(canvas);
  figure.append(button);
}
