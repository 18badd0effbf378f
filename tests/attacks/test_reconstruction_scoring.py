import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from secure_dbfed.attacks.page import decode_rows, png
from secure_dbfed.attacks.reconstruction import scoring
from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.spaces import (
    Images,
    Rows,
    Vectors,
    read_cells,
    write_cells,
)
from secure_dbfed.data.schema import Column, Schema
from tests.attacks.observed import encoded, pictures

PICTURES = Images((3, 16, 16))
TABLE = Rows(
    Schema(
        columns=(
            Column(name="age", type="number", min=0, max=100, integer=True, knots=7),
            Column(name="pay", type="number", min=0, max=10_000, scale="log", knots=2),
            Column(name="ward", type="category", categories=("east", "west")),
        )
    )
)


def rows(*cells):
    return encoded(pd.DataFrame(cells, columns=["age", "pay", "ward"]), TABLE)


@given(st.none() | st.integers(0, 100), st.integers(0, 10_000), st.sampled_from(["east", "west"]))
def test_decoding_undoes_the_encoding(age, pay, ward):
    inputs = rows((age, pay, ward))
    age_text = "(missing)" if age is None else str(age)
    assert decode_rows(TABLE, inputs) == [{"age": age_text, "pay": str(pay), "ward": ward}]
    assert torch.allclose(write_cells(TABLE, read_cells(TABLE, inputs)), inputs, atol=1e-5)


def test_unlisted_and_missing_categories_are_named():
    decoded = decode_rows(TABLE, rows((1, 2.25, "north"), (1, 2, None)))
    assert [(row["pay"], row["ward"]) for row in decoded] == [
        ("2.25", "(other)"),
        ("2", "(missing)"),
    ]


def test_a_number_must_be_near_and_a_category_exact():
    guesses = rows((42, 500, "east"), (44, 5, "west"), (None, 500, None))
    truths = rows((40, 500, "east"), (40, 500, "east"), (0, 500, "north"))
    agreeing = scoring.agree(read_cells(TABLE, guesses), read_cells(TABLE, truths)).numpy()
    assert agreeing.tolist() == [[True] * 3, [False] * 3, [False, True, False]]
    assert scoring.similarity(TABLE, guesses, truths).diagonal() == pytest.approx([1, 0, 1 / 3])


def test_psnr_ignores_the_order_of_the_batch():
    truth = pictures(3)
    table = scoring.similarity(PICTURES, truth.flip(0) + 0.1, truth)
    assert scoring.matched(table) == pytest.approx(20, abs=1e-3)
    assert scoring.pairs(table)[1].tolist() == [2, 1, 0]
    assert np.isfinite(scoring.similarity(PICTURES, truth, truth)).all()


def test_one_good_guess_cannot_count_for_two_rows():
    assert scoring.matched(np.array([[1.0, 0.9], [0.0, 0.1]])) == pytest.approx(0.55)


def test_guesses_that_know_nothing_pass_the_test_of_many_trials_only_at_its_level():
    generator, space = np.random.default_rng(0), Vectors((4,))

    def drawn(count):
        return torch.from_numpy(generator.normal(size=(count, 4)))

    def p_value():
        guesses = (Reconstruction(drawn(1), np.zeros(1), None, "luck") for _ in range(2))
        trials = [scoring.Trial(guess, generator.choice(30, 1)) for guess in guesses]
        return scoring.lineup_test(space, trials, drawn(30), 0.1, generator).p_value

    assert 4 <= sum(p_value() <= 0.1 for _ in range(150)) <= 26


def test_closer_strangers_and_ties_lower_the_rank():
    guess, truth = torch.tensor([[1.0, 0]]), torch.tensor([[1.0, 1]])
    strangers = torch.tensor([[1.0, 0.5], [1, 1], [0, 1]])
    assert scoring.lineup_ranks(Vectors((2,)), guess, truth, strangers).tolist() == [3]


@pytest.mark.parametrize("channels", [1, 3])
def test_png_keeps_the_pixels(channels):
    image = pictures(1)[0, :channels, :5]
    pixels = np.atleast_3d(Image.open(io.BytesIO(png(image))))
    assert np.abs(pixels.transpose(2, 0, 1) / 255 - image.numpy()).max() <= 0.51 / 255
