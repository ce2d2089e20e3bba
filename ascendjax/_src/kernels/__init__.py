"""Fast versions of the formulas in `ascendjax.reference`, tuned to XLA and to the processor."""
