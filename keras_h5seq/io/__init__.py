"""Byte ranges of local and remote files, noticing that a file has changed, and temporary files."""
