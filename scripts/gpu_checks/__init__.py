"""The parts of `check_gpu.py`. A check returns its figures, and raises if it fails."""
