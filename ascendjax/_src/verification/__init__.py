"""Judging a device's output."""
