"""Small made-up data for tests."""

import numpy as np
import pandas as pd
import torch

COLUMNS = {"target": "outcome", "sensitive": "sex"}


def patients(rows=400, seed=0):
    """A table whose outcome follows from age, dose and ward, with a higher rate for men."""
    generator = np.random.default_rng(seed)
    age, dose = generator.integers(20, 90, rows), generator.uniform(0, 5, rows).round(2)
    ward = generator.choice(["east", "north", "west"], rows)
    sex = generator.choice(["Female", "Male"], rows)
    risk = (age - 55) / 10 + (dose - 2.5) + (ward == "west") + (sex == "Male") - 0.8
    outcome = np.where(risk + generator.normal(0, 0.5, rows) > 0, "yes", "no")
    return pd.DataFrame({"age": age, "dose": dose, "ward": ward, "sex": sex, "outcome": outcome})


def triple(rows=200, classes=2, groups=2, features=6, seed=0):
    """(inputs, labels, groups), in which the label is the largest of the first inputs."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, features, generator=generator)
    return (
        inputs,
        inputs[:, :classes].argmax(1),
        torch.randint(groups, (rows,), generator=generator),
    )


def with_older_men(table):
    """Age then goes with sex, so a model shows a gap that a rule has to close."""
    is_man = (table.age > 55) ^ (table.index % 4 == 0)
    return table.assign(sex=np.where(is_man, "Male", "Female"))
