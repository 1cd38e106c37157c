"""`H5Array`, and one file for each lazy transformation."""
