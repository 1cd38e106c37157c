"""The `keras-h5seq` command."""
