"""The faults that the diagnosis searches for, in families."""
