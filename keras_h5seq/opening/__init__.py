"""From the arguments of an `H5Array` to the one source that reads its stored rows."""
