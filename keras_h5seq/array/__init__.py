"""Row numbers to values, across files."""
