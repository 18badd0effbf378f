from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed.data.examples import Units
from secure_dbfed.data.hashing import mixed, row_hashes
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.tabular import tabular_dataset
from secure_dbfed.data.tensors import tensor_dataset
from secure_dbfed.errors import InputError
from tests.data.tables import WIDE, read
from tests.samples import patients, triple

STRATA = np.repeat(np.arange(8), 500)


def dealt(strata, clients, alpha=None, seed=0):
    units = Units(mixed(np.arange(len(strata)), 0), strata)
    return Split(clients, alpha, seed).dealt(units, np.arange(len(strata)))


def places(dataset):
    """Every row, with its part and its site."""

    def rows(part, sites):
        inputs = part.inputs.take(torch.arange(len(part))).numpy()
        return zip(sites, map(bytes, inputs), part.labels, part.groups, strict=True)

    found = [
        (name, *row) for name, own in dataset.clients.items() for row in rows(own, [0] * len(own))
    ]
    found += [("test", *row) for row in rows(dataset.test, dataset.test_sites)]
    return Counter(
        found + [("aside", *r) for r in rows(dataset.validation, dataset.validation_sites)]
    )


def placed(frames, alpha=None, seed=0, **choices):
    sites = {f"site-{n}": read(frame) for n, frame in enumerate(frames)}
    split = Split(3, alpha, seed, validation=0.2)
    return places(tabular_dataset("made up", sites, None, WIDE, ColumnChoices(**choices), split))


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    at=st.integers(0, 199),
    how=st.sampled_from([{}, {"alpha": 2.0}, {"partition": "ward"}]),
    by_person=st.booleans(),
    is_copy=st.booleans(),
)
def test_one_person_more_moves_nobody_else(seed, at, how, by_person, is_copy):
    frame = patients(200).assign(who=np.arange(200) // 2 if by_person else 0)
    added = frame[at : at + 1] if is_copy else patients(1, seed=seed + 1).assign(who=0)
    added = patients(50, seed=seed + 1).assign(who=999) if by_person else added
    how = how | {"seed": seed, "person": "who" if by_person else None}
    before, after = (
        placed([f], **how) for f in (frame, pd.concat([frame[:at], added, frame[at:]]))
    )
    assert not before - after and (after - before).total() == len(added)
    assert len({place[:2] for place in after - before}) == 1


def test_a_person_at_several_sites_counts_at_one():
    frames = [patients(100, seed).assign(who=np.arange(100) + 100 * seed) for seed in range(3)]
    roaming = [pd.concat([f, patients(4, 9 + n).assign(who=-1)]) for n, f in enumerate(frames)]
    added = placed(roaming, person="who") - placed(frames, person="who")
    assert added.total() == 12 and len({place[:2] for place in added}) == 1


def test_equal_rows_fall_on_both_sides():
    table = read(pd.DataFrame({"a": ["x"] * 2000, "b": ["y"] * 2000}))
    parts = Split(2, None, 0, validation=0.25).parts(row_hashes(table), holds_out=True)
    assert np.bincount(parts) / 2000 == pytest.approx([0.6, 0.2, 0.2], abs=0.03)


def test_a_file_that_is_saved_another_way_splits_alike(tmp_path):
    frame = patients(100)
    frame.loc[::7, "dose"] = None
    other = frame.assign(sex=frame["sex"].str.upper(), age=frame["age"] * 1.0).iloc[::-1, ::-1]
    other.rename(columns=str.title).to_csv(
        tmp_path / "b.csv", sep=";", decimal=",", na_rep="NA", index=False
    )
    frame.to_parquet(tmp_path / "a.parquet")
    first, second = (row_hashes(read(tmp_path / name)) for name in ("a.parquet", "b.csv"))
    assert len(set(first)) == 100 and list(first) == list(second[::-1])


def test_one_more_row_of_tensors_moves_no_other():
    rows, split = triple(101), Split(3, 1.0, 0, validation=0.2)
    before, after = (
        places(tensor_dataset({"a": own}, None, None, split))
        for own in ([p[1:] for p in rows], rows)
    )
    assert not before - after and (after - before).total() == 1


def test_a_smaller_alpha_makes_sites_differ_more():
    def skew(alpha):
        sites = dealt(STRATA, 4, alpha)
        return np.std(
            [np.bincount(STRATA[sites == n], minlength=8) / sum(sites == n) for n in range(4)]
        )

    assert skew(0.2) > 2 * skew(5) > 4 * skew(None)


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_the_seed_fixes_the_partition(alpha):
    first, again, other = (dealt(STRATA, 3, alpha, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_impossible_partitions_are_refused():
    with pytest.raises(InputError, match="more sites"):
        dealt(STRATA[:3], 4)
    with pytest.raises(InputError, match="empty"):
        dealt(STRATA, 40, 0.001)


@pytest.mark.parametrize("seed", range(5))
def test_a_draw_that_leaves_a_site_empty_is_repeated_only_without_privacy(seed):
    assert np.bincount(dealt(STRATA, 12, 0.1, seed), minlength=12).all()
    private = Split(40, 0.001, seed, survey=Survey(sizes={"any": 1}))
    sites = private.dealt(Units(mixed(np.arange(4000), 0), STRATA), np.arange(4000))
    assert len(set(sites)) < 40


def test_tensors_keep_their_rows_together():
    inputs, labels, groups = triple(100)
    backwards = inputs.numpy()[::-1], labels.flip(0), groups.flip(0)
    data = tensor_dataset(
        {"a": (inputs, labels, groups), "b": backwards}, None, None, Split(5, None, 0)
    )
    assert sum(map(len, [*data.clients.values(), data.test])) == 200
    for rows in (*data.clients.values(), data.test):
        taken = rows.inputs.take(torch.arange(len(rows)))
        assert taken[:, :2].argmax(1).tolist() == rows.labels.tolist()


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, np.full((20, 3), "x"), "not all numbers"),
        (0, torch.full((20, 3), torch.nan), "NaN"),
        (1, torch.ones(20), "only one value"),
        (1, torch.full((20,), 0.5), "whole number"),
        (2, torch.zeros(19), "each of its 20 rows"),
    ],
)
def test_bad_tensors_are_refused(place, value, cause):
    parts = list(triple(20))
    parts[place] = value
    with pytest.raises(InputError, match=cause):
        tensor_dataset({"a": tuple(parts)}, None, None, Split(2, None, 0))
