"""`clapboard inspect`: the topics, clocks, gaps and takes of a recording, without exporting it."""
