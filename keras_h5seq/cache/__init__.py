"""Copies of data that is slow to decode."""
