"""Lining shards up by what their axes mean, before they are joined."""
