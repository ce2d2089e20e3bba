"""Decides whether a device's output lies within the error bounds of a correct computation.

`hypothesis.py` splits a call into plain matrix products. `envelope.py` bounds each rank's partial
result, and `intervals.py` adds these bounds over the ranks. `judge.py` compares the output with
them, and `report.py` holds the result. `quantized/` checks the output of a quantizer.

This folder models only a correct device. The faults are in `diagnosis`.
"""
