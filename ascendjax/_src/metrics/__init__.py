"""Compares a tensor with a golden under the vendor's accuracy standards, without JAX."""
