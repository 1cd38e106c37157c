"""What other software means by its datasets and groups: one file for each convention."""
