"""Chooses the cases of a test that the default suite runs."""

import pytest


def quick_cases(cases, *quick, name=str):
    """Parameters for `parametrize`, with ids from `name`. Those not named in `quick` are thorough.

    A case that is a tuple gives one value to each argument of the test.
    """
    cases = list(cases)
    unknown = set(quick) - {name(case) for case in cases}
    assert not unknown, f"No case is named {unknown}. The names are {list(map(name, cases))}."
    return [
        pytest.param(
            *(case if type(case) is tuple else [case]),
            id=name(case),
            marks=[] if name(case) in quick else [pytest.mark.thorough],
        )
        for case in cases
    ]
