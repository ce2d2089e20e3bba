"""Reads and writes tensor files.

`read.py` is the entry point for reading. The readers in `binary.py`, `text.py` and `tables.py`
describe each tensor as a `StoredTensor`, and `interpret.py` turns that into an array.
`checkpoints` has the folders of whole models.
"""
