"""Readers and writers of the files that tensors come in."""
