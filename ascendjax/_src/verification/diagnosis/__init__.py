"""Finding the cause of an output that does not verify."""
