format_version: 1
latency:
  observation.images.world: {latency_ms: 20.0, exposure_to_arrival_ms: 21.0, source: calibration, note: 'from the calibration
      file, since nothing in the picture moves with the joints'}
camera_info: {}
