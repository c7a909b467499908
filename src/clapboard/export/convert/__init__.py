"""Conversion between dataset formats, for `clapboard import` and `clapboard cache`."""
