"""How far a tensor is from a golden, and the vendor's standards for that. Imports no JAX."""
