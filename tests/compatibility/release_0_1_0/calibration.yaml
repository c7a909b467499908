format_version: 1
latency:
  observation.images.world: {latency_ms: 20, note: measured on a bench}
