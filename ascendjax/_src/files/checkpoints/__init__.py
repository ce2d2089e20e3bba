"""Loads and saves the checkpoint folders of quantization tools.

`api.py` is the entry point. `folder.py` reads a folder's headers. `modelslim.py` and
`compressed_tensors.py` give each quantized layer a `CheckpointLayout`, which lists its tensors.
`layout.py` checks, decodes and encodes those tensors, in the same way for every tool.
"""
