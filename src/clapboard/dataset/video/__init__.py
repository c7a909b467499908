"""The MP4 videos of a dataset: encoding, decoding, copying and indexing."""
