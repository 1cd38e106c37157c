"""Reading ahead of a loop. Only speed depends on it."""
