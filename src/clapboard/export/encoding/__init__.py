"""Video encoding for export, import and the training cache: jobs, their cache, and the Ray backend."""
