"""Decoders for each image format. Importing them loads OpenCV and FFmpeg."""
