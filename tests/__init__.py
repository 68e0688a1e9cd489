import os

# Before numpy and torch read it. Tests run side by side, and idle threads of BLAS spin.
os.environ["OMP_NUM_THREADS"] = "1"
