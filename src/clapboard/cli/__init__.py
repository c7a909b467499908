"""The `clapboard` command."""
