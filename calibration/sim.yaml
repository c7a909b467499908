# The simulator stamps each image with its exposure time, so its latency is zero. See docs/reference/calibration.md.
format_version: 1
latency:
  observation.images.world: {latency_ms: 0}
  observation.images.wrist: {latency_ms: 0}
