"""Writing new files: `write_h5`, `predict_to_h5` and `repack`."""
