"""Everything that depends on how Keras's `fit`, `evaluate` and `predict` work inside."""
