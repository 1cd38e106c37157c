"""Finding files and datasets, and scanning each file once into a manifest."""
