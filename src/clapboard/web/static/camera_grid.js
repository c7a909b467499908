// A grid of camera images, shared by the review view and the live view.

import { createElement } from "./dom.js";

/** Draws `bitmap` on `canvas` at its own size, then releases it. */
export function drawBitmap(canvas, bitmap) {
  if (canvas.width !== bitmap.width || canvas.height !== bitmap.height) {
    Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
  }
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
}

/** One camera's canvas and caption. */
class CameraView {
  constructor(feature) {
    this.canvas = createElement("canvas");
    this.detail = createElement("span");
    const caption = createElement("figcaption", "truncate", feature.replace(/^observation\.images\./, ""), this.detail);
    this.figure = createElement("figure", "", this.canvas, caption);
  }

  drawImage(bitmap) {
    drawBitmap(this.canvas, bitmap);
  }

  /** Dims the image and overlays `message`, so that a stale image does not look current. Null clears it. */
  setError(message) {
    if (message) this.figure.dataset.error = message;
    else delete this.figure.dataset.error;
  }
}

/** Fills `container` with one CameraView per feature, and returns the views. `aspectRatio` is that of one image. */
export function createCameraGrid(container, features, maxColumnCount, aspectRatio = 4 / 3) {
  const views = features.map((feature) => new CameraView(feature));
  const rowCount = Math.ceil(views.length / maxColumnCount) || 1;
  const columnCount = Math.ceil(views.length / rowCount) || 1;
  container.style.setProperty("--columns", columnCount);
  container.style.setProperty("--aspect-ratio", (aspectRatio * columnCount) / rowCount);
  container.replaceChildren(...views.map((view) => view.figure));
  return views;
}
