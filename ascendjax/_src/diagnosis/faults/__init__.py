"""The faults that the diagnosis searches for. `diagnosis/__init__.py` lists these files."""
