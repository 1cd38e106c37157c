"""The lazy methods of `H5Array`, with a file for each."""
