"""Copies of decoded and fetched data, and reading ahead of a loader."""
