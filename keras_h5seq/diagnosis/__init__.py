"""The report on the data of a loader, and the contract for subclasses."""
