"""Names the cause of an output that does not verify.

`diagnose` lists the families of questions. Each is a file, and proposes `Cause`s from the
`Evidence`. `search` checks them, and `claim` decides where in the output one holds.
"""
