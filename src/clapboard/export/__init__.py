"""Export of recordings to a dataset. `pipeline.export_dataset` is the entry point."""
