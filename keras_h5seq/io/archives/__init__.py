"""HDF5 files inside zip and tar archives, and compressed HDF5 files."""
