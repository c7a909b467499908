"""Find the takes of a recording from marks, motion, environment signals or annotations."""
