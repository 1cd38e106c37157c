"""The figures by which a change is judged. Each is our time over that of what users would call."""
