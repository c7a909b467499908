import os

# As in the `clapboard` command. OpenBLAS reads this when NumPy is imported, which conftest.py does. On a busy computer,
# its threads spin, and make a latency measurement take ten times the CPU time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
