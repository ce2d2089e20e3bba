"""Judges the output of a vector instruction, and finds the call that gives the device's bits.

    verify   `verify_vector` and its report.
    trial    `Trial`, a call that the device may have run, and `Dump`, which runs it on the data.
    search   Changes the call's arguments until its output is the device's.
    solve    Reads the mask, the count and the scalar from the data.
    slips    Familiar wrong values of each argument. The search tries them first.
    wording  Turns the difference between two calls into findings.

To name one more familiar mistake, add a line to slips.py.
"""
