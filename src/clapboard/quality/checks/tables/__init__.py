"""Checks of the numeric data in the Parquet tables of a dataset."""
