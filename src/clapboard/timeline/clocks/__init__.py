"""Clock models: estimate how each stream's timestamps map onto one timeline. See docs/design/clocks.md."""
