"""Sources of rows: a layout for each kind of storage, the executor, and sources made of others."""
