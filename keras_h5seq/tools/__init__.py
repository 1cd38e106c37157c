"""For people: the command line, the report on a loader's data, and the contract for subclasses."""
