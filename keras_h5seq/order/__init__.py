"""(seed, epoch, index) to row numbers. Pure NumPy, with no I/O."""
