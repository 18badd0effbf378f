"""A small lender's table, and additive runs on it."""

import numpy as np
import pandas as pd

import secure_dbfed

SCHEMA = """public = true
target = "approved"
sensitive = ["sex"]
positive_label = "yes"
columns = [
  {name="income", type="number", min=0, max=2000, scale="log", knots=16},
  {name="debt", type="number", min=0, max=80, knots=9},
  {name="home", type="category", categories=["own", "rent", "=other"]},
  {name="sex", type="category", categories=["F", "M"]},
  {name="approved", type="category", categories=CLASSES},
]
"""
HOMES = {"own": 0.6, "rent": -0.6, "=other": 0.0}


def loans(rows=3000, seed=0, classes=2):
    """Approval rises with income but for a dip in the middle. Women earn less."""
    generator = np.random.default_rng(seed)
    sex = generator.choice(["F", "M"], rows)
    income = generator.lognormal(4.1 + 0.6 * (sex == "M"), 0.6).round()
    frame = pd.DataFrame({"income": income, "debt": generator.uniform(0, 80, rows).round(1)})
    frame["home"], frame["sex"] = generator.choice(list(HOMES), rows, p=[0.5, 0.4, 0.1]), sex
    merit = np.log(income / 80) - 1.2 * (abs(income - 100) < 20) - (frame.debt - 40) / 20
    merit += frame.home.map(HOMES) + generator.logistic(size=rows)
    refused = np.where((merit < -1.5) & (classes > 2), "never", "no")
    return frame.assign(approved=np.where(merit > 0, "yes", refused))


def settings_in(folder, classes=2):
    folder.mkdir(exist_ok=True)
    names = ["no", "yes", "never"][:classes]
    (folder / "schema.toml").write_text(SCHEMA.replace("CLASSES", str(names)), encoding="utf-8")
    return {"schema": folder / "schema.toml", "model": "additive", "clients": 3, "device": "cpu"}


def trained(folder, classes=2, rows=3000, **settings):
    data, settings = loans(rows, classes=classes), settings_in(folder, classes) | settings
    return secure_dbfed.train(settings, data=data, out=folder / "run")
