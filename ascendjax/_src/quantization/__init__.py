"""Quantizers, quantized arrays, and the rules and layouts of their scales."""
