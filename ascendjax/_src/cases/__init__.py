"""Case folders, their generated inputs, and the comparison of all schemes."""
