"""A browser and a review server for tests."""
