"""Verifies a quantizer kernel's scales and codes, and finds the cause of a failure."""
