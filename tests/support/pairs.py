"""Parametrizes a test so that any two values meet, which takes far fewer cases than every combination."""

import itertools

import pytest


def _covering(sizes):
    """Return rows of indices in which each pair of values occurs, by always taking the row that adds most."""
    rows = list(itertools.product(*map(range, sizes)))
    pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        # Among equals, the sum of the indices takes turns, so that no value gets most of the rows.
        chosen.append(max(rows, key=lambda row: (len(pairs[row] & missing), sum(row) % 2 == len(chosen) % 2)))
        missing -= pairs[chosen[-1]]
    return sorted(chosen)


def every_pair(*, on_devices=False, **values):
    """Like a `parametrize` for each keyword. With `on_devices`, the device of the `target` fixture is one more."""
    axes = {name: list(each) for name, each in values.items()} | ({"target": ["cpu", "cuda"]} if on_devices else {})
    cases = []
    for row in _covering(map(len, axes.values())):
        case = [each[index] for each, index in zip(axes.values(), row, strict=True)]
        marks = [pytest.mark.simulated] if on_devices and case[-1] == "cuda" else []
        cases.append(pytest.param(*case, marks=marks, id="-".join(map(str, case))))
    return pytest.mark.parametrize(list(axes), cases, indirect=["target"] * on_devices)
