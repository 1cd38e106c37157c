"""Guessing the loader that suits a set of files, for `inspect` and `check`."""
