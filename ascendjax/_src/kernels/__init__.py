"""The formulas of `ascendjax.reference`, made fast: all that is tuned to XLA or a processor."""
