"""Upload to the Hugging Face Hub, for `clapboard push`."""
