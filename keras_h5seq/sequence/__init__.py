"""Batches for Keras. Only `h5sequence` and `lifecycle` import it."""
