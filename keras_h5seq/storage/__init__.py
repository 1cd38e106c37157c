"""One dataset's bytes: a reader for each layout, the cache, and open handles."""
