"""Camera latency, measured as the lag between image motion and joint motion. See docs/design/latency.md."""
