"""Measure whether the text of a page is legible: its contrast, and whether anything cuts it off."""

import os
from pathlib import Path

MIN_CONTRAST_RATIO = 4.5
VIEWPORTS = {"phone": {"width": 390, "height": 844}, "laptop": {"width": 1366, "height": 650}}
# Returns a description of each visible text that is clipped, or whose WCAG contrast ratio is below `minRatio`.
FIND_DEFECTS_JS = """(minRatio) => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getAncestors = (element) => (element ? [...getAncestors(element.parentElement), element] : []);
  function computeLuminance(layers) {
    for (const [fillStyle, globalAlpha] of [["#fff", 1], ...layers]) {
      Object.assign(context, { fillStyle, globalAlpha }).fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map((value) =>
      value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }
  function computeContrast(element, color) {
    let opacity = 1;
    const backgrounds = getAncestors(element).map((ancestor) => {
      const style = getComputedStyle(ancestor);
      return [style.backgroundColor, (opacity *= style.opacity)];
    });
    const values = [backgrounds, [...backgrounds, [color, opacity]]].map((layers) => computeLuminance(layers) + 0.05);
    return Math.max(...values) / Math.min(...values);
  }
  function isClipped(element, box) {
    // These are abbreviated on purpose, or scroll with the timeline.
    if (element.closest(".truncate, h1, .lane, .scrollable")) return false;
    if (box.left < -1 || box.right + scrollX > document.documentElement.clientWidth + 1) return true;
    return getAncestors(element).some((ancestor) => {
      const bounds = ancestor.getBoundingClientRect();
      const isOutside = box.bottom > bounds.bottom + 1 || box.right > bounds.right + 1;
      return isOutside && getComputedStyle(ancestor).overflowY === "hidden";
    });
  }
  const defects = new Set();
  const root = document.querySelector("dialog[open]") ?? document.body;
  for (const element of root.querySelectorAll(":not(:disabled, option, style, svg *)")) {
    const style = getComputedStyle(element);
    if (!element.checkVisibility() || style.fontSize === "0px") continue;
    const texts = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
    const placeholderColor = element.placeholder && getComputedStyle(element, "::placeholder").color;
    const colors = [texts.length && style.color, placeholderColor];
    const label = `${element.tagName} "${(element.placeholder ?? element.textContent).trim().slice(0, 40)}"`;
    for (const ratio of colors.filter(Boolean).map((color) => computeContrast(element, color))) {
      if (ratio < minRatio) defects.add(`${label} has a contrast of ${ratio.toFixed(1)}`);
    }
    for (const text of texts) {
      const range = new Range();
      range.selectNode(text);
      if (isClipped(element, range.getBoundingClientRect())) defects.add(`${label} is clipped`);
    }
  }
  for (const figure of root.querySelectorAll("figure[data-error]")) {
    if (figure.scrollHeight > figure.clientHeight + 1) defects.add(`"${figure.dataset.error}" is clipped`);
  }
  return [...defects];
}"""


def assert_legible(page, screen_name):
    """Assert that the page's text is legible at each of VIEWPORTS, in the light and the dark color scheme.

    If CLAPBOARD_SCREENSHOTS names a directory, this also saves a screenshot of each there. The last viewport remains.
    """
    defects = {}
    for viewport_name, viewport in VIEWPORTS.items():
        page.set_viewport_size(viewport)
        for color_scheme in ("dark", "light"):
            page.emulate_media(color_scheme=color_scheme)
            name = f"{screen_name}_{viewport_name}_{color_scheme}"
            defects[name] = page.evaluate(FIND_DEFECTS_JS, MIN_CONTRAST_RATIO)
            if directory := os.environ.get("CLAPBOARD_SCREENSHOTS"):
                page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)
    assert not any(defects.values()), defects
