"""Finds the matrix products of a whole model, and runs them as quantized layers."""
