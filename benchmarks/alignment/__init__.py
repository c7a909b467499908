"""The benchmark of alignment accuracy on synthetic recordings with known exposure times."""
