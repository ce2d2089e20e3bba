"""Case folders, the inputs generated for them, and the survey of all schemes."""
