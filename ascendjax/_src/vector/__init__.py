"""The masked, strided vector engine: addressing, the unified buffer and the instructions."""
