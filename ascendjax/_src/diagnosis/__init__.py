"""Finds the cause of an output that does not verify.

The diagnosis assumes a fault, computes what a device with that fault would write, and compares that
with the output. It uses the same intervals as the verdict, and runs in NumPy.

How it runs:

1. `verify` passes an `Evidence` (evidence.py) to `diagnose` (diagnose.py). The evidence holds the
   output, the status of each element, and the call's arrays as `CallData` (call_data.py).
2. `Search` (search.py) calls each family in `diagnose._FAMILIES`. A family is a function in
   faults/ that takes the evidence and yields `Cause`s. It can estimate a fault's numbers by least
   squares on `evidence.fit_sample`.
3. A cause has a description (wording.py helps) and a `grade_fn`. That function grades elements as
   FITS, NEAR or FAR, as if the device had the fault (injection.py). The search tries it on about 16
   elements (`screen_grid`), then on about 1,000 (`check_grid`), and then on the whole output.
4. The best cause, and any that tie with it, become `Finding`s. The search is repeated on the wrong
   elements that are left. unexplained.py describes those that no cause explains.

What each file of faults/ looks for:

    added_terms  A bias, residual or offset that is missing, repeated or added at the wrong step.
                 As a fallback, any constant or factor on each row or column.
    miscounted   The whole sum, a rank or a range of k that counts the wrong number of times.
    misread      An input read at wrong indices, in a wrong layout, or from another rank or expert.
    misused      A misapplied scale, an input in a wrong or narrower format, or a read past k.
                 Also an input that is changed elementwise, for example to its absolute values.
    moved        Correct values in the wrong place, wrong shards, or an uncleared accumulator.
    output       An extra function such as ReLU on the result, or its bits read as another type.
    rounding     Another rounding, order of steps, rank sum or chip, or a narrow accumulator.
    catalogs     No search of its own: the casts, layouts and index rules that the others try.

vector/ judges the vector unit (`verify_vector`). It is exact and does not use this engine; its
`__init__.py` is its guide.

How to add a fault:

1. Add a kernel with the fault to `BUGS` in tests/verification/planted_bugs.py, and see that
   `pytest -m "not slow" tests/verification/test_diagnosis_families.py` fails on it.
2. Describe the fault in the first of these ways that can express it:
   - For one more cast, layout or index rule, add an entry in catalogs.py. For a function of the
     output, use the table at the top of output.py. For a function of an input, use
     `misused._VALUE_MISUSES`, or `misused._misuses` if it depends on the input's format.
   - If the device uses other input values, make a `Misreading` and pass it to `Screener.causes`
     (screening.py), which also finds the rank and the range of k. See `misused._exchanged_scales`.
   - Otherwise yield a `Cause`. Make its `grade_fn` with `CallData.grader`, from a function that
     returns a changed `FaultHypothesis`. See `added_terms._wrong_steps`.
3. List a new family in `diagnose._FAMILIES`, and a new kind in `FindingKind` and docs/diagnosis.md.
4. Run all of that test file, since an early family can take over the faults of a later one.
"""
