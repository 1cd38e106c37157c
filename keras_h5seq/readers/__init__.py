"""One reader for each storage layout, and the decoded copies in front of them."""
