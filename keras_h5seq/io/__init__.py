"""The byte source: ranges of local and remote files, their identity, and scratch space."""
