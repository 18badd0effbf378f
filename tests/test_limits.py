"""Each stated limit holds at its value. Just past it, nothing is written and nothing is spent.

The limits of encrypted values are tested in `aggregation`.
"""

import gzip
import zipfile
from collections import defaultdict

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from PIL import Image

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.aggregation.identities import Identity
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data import delimited, sizes
from secure_dbfed.data.images.decoding import decode
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.sweeps.plan import SweepPlan
from tests.adaptation.shifted import clinic, prepared
from tests.data.tables import read, write
from tests.samples import COLUMNS, patients

BRIEF = COLUMNS | {"rounds": 1, "clients": 2, "model": "linear"}
PRIVATE = {"dp_epsilon": 8, "person": "none"}
EXACT = dict.fromkeys(["dp_epsilon", "budget", "lifetime_epsilon"])  # a limit only without DP


def category(name, count):
    return Column(name=name, type="category", categories=tuple(f"v{n}" for n in range(count)))


def declared(*inputs, classes=2, groups=2, rows=200):
    """Rows, and a schema that declares these inputs."""
    columns = *inputs, category("outcome", classes), category("sex", groups)
    generator = np.random.default_rng(0)
    cells = {
        one.name: generator.choice(one.categories, rows) if one.categories else np.arange(rows) % 2
        for one in columns
    }
    schema = Schema(public=True, target="outcome", sensitive=("sex",), columns=columns)
    return {"data": pd.DataFrame(cells), "schema": schema}


def number(name="dose", **stated):
    return Column(name=name, type="number", min=0, max=1, **stated)


def with_inputs(count):
    """A category takes two more inputs, for unknown and missing values."""
    counts = [*[998] * 19, 2, count - 19_006]
    return declared(*(category(f"c{n}", size) for n, size in enumerate(counts)))


def with_columns(count):
    ignored = [Column(name=f"c{n}", type="ignore") for n in range(count - 3)]
    table = declared(number())
    spare = pd.DataFrame(0, table["data"].index, [one.name for one in ignored])
    schema = table["schema"].model_copy(update={"columns": (*table["schema"].columns, *ignored)})
    return {"data": table["data"].join(spare), "schema": schema}


def with_cell(length):
    rows = patients()
    rows.loc[:9, "ward"] = "x" * length
    return {"data": rows}


def with_number(value):
    table = declared(number())
    return table | {"data": table["data"].assign(dose=[value, -value, *[0.5] * 198])}


def with_sites(count, **settings):
    return declared(number(), rows=max(200, 20 * count)) | {"clients": count, **settings}


def with_smallest_site(rows):
    table = patients().assign(site=np.repeat(["small", "large"], [rows, 400 - rows]))
    return {"data": table, "partition": "column:site", "clients": None}


def sharing(colluders, sites):
    noise = {"encrypt": True, "noise": "shared", "colluding_sites": colluders}
    return with_sites(sites, **noise, **PRIVATE)


# What makes the settings from a value, the limit, a value just past it, and what the refusal says.
LIMITS = {
    "classes": (lambda n: declared(number(), classes=n), 100, 101, "limit is 100"),
    "groups": (lambda n: declared(number(), groups=n), 100, 101, "limit is 100"),
    "categories": (lambda n: declared(category("ward", n)), 1000, 1001, "1,?000"),
    "inputs": (with_inputs, 20_000, 20_001, "20,000"),
    "columns": (with_columns, 5000, 5001, "5,?000"),
    "knots": (lambda n: declared(number(knots=n)), 256, 257, "256"),
    "fine knots": (lambda n: declared(number(fine_knots=n)), 1024, 1025, "1,?024"),
    "cell": (with_cell, 131_072, 131_073, "131,?072"),
    "magnitude": (with_number, 9.99e299, 1e300, "too large"),
    "sites": (with_sites, 1000, 1001, "1,000"),
    "rows at a site": (lambda n: with_smallest_site(n) | EXACT, 5, 4, "5 rows"),
    "encrypted sites": (lambda n: with_sites(n, encrypt=True), 128, 129, "2 to 128"),
    "fewest encrypted sites": (lambda n: with_sites(n, encrypt=True), 2, 1, "2 to 128"),
    "sites that share noise": (lambda n: sharing(1, n), 128, 129, "2 to 128"),
    "colluding sites": (lambda n: sharing(n, 4), 3, 4, "--colluding-sites"),
    "least ε": (lambda n: declared(number()) | {"dp_epsilon": n}, 0.01, 0.0099, "0.01 to 100"),
    "most ε": (lambda n: declared(number()) | {"dp_epsilon": n}, 100, 100.1, "0.01 to 100"),
    "least clip norm": (lambda n: sharing(1, 3) | {"dp_clip_norm": n}, 1e-3, 9e-4, "clip"),
    "most clip norm": (lambda n: sharing(1, 3) | {"dp_clip_norm": n}, 1e6, 1.1e6, "clip"),
    "seed": (lambda n: {"data": patients(), "seed": n}, 2**63 - 1, 2**63, "seed"),
    "validation": (lambda n: {"data": patients(), "validation": n}, 0.5, 0.51, "validation"),
    "purpose": (lambda n: {"data": patients(), "purpose": "x" * n}, 2000, 2001, "purpose"),
}


def train(folder, settings):
    settings = BRIEF | settings
    settings.pop("data").to_csv(folder / "rows.csv", index=False)
    if schema := settings.pop("schema", None):
        (folder / "schema.toml").write_text(schema.to_toml())
        settings["schema"] = folder / "schema.toml"
    return secure_dbfed.train(settings | {"data": folder / "rows.csv"}, out=folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITS)
def test_a_run_at_a_limit_gives_scores(tmp_path, name):
    settings_with, limit, _, _ = LIMITS[name]
    run = train(tmp_path, settings_with(limit))
    np.testing.assert_allclose(run.predict_proba(tmp_path / "rows.csv").sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("name", LIMITS)
def test_a_run_past_a_limit_is_refused_before_it_spends(tmp_path, name):
    settings_with, _, beyond, message = LIMITS[name]
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 1000}
    with pytest.raises(ValueError, match=message):
        train(tmp_path, PRIVATE | budget | settings_with(beyond))
    assert {path.name for path in tmp_path.iterdir()} <= {"rows.csv", "schema.toml"}


@pytest.mark.parametrize(
    ("setting", "limit", "beyond", "needs"),
    [
        ("rounds", 10_000, 10_001, {}),
        ("local_epochs", 1000, 1001, {}),
        ("local_steps", 100_000, 100_001, {}),
        ("image_size", 8, 7, {}),
        ("image_size", 512, 513, {}),
        ("feature_depths", 8, 9, {"pretrained": True}),
    ],
)
def test_settings_that_are_too_costly_to_run_here(setting, limit, beyond, needs):
    assert getattr(TrainConfig(**needs, **{setting: limit}), setting) == limit
    with pytest.raises(ValueError, match=setting.replace("_", ".")):
        TrainConfig(**needs, **{setting: beyond})


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "cell", ["x" * 99_999, '"' + "x\n" * 49_998 + 'x"'], ids=["bare", "quoted"]
)
def test_characters_in_a_line(tmp_path, cell, end):
    header, row = ",".join(map("c{}".format, range(40))), ",".join([cell] * 40)
    assert len(read(write(tmp_path / "t.csv", f"{header}{end} {row}{end}"))) == 1
    with pytest.raises(InputError, match=r"row 2.*4,000,000"):
        read(write(tmp_path / "t.csv", f"{header}{end}{' ' * (4 - len(end))}{row}{end}"))


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.xlsx"])
@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 40), ("MOST_CELLS", 200)])
def test_rows_and_cells_in_a_file(tmp_path, monkeypatch, name, limit, value):
    """The real limits take a benchmark."""
    kind = {"parquet": "parquet", "xlsx": "excel"}.get(name[2:], "csv")
    getattr(patients(40), f"to_{kind}")(tmp_path / name, index=False)
    monkeypatch.setattr(sizes, limit, value)
    assert len(read(tmp_path / name)) == 40
    monkeypatch.setattr(sizes, limit, value - 1)
    with pytest.raises(InputError, match=f"limit is {value - 1} "):
        read(tmp_path / name)


def test_rows_that_a_statistical_file_announces(tmp_path):
    pyreadstat.write_sav(patients(40), path := tmp_path / "t.sav")
    raw = path.read_bytes()
    path.write_bytes(raw[:80] + (50_000_001).to_bytes(4, "little") + raw[84:])
    with pytest.raises(InputError, match="50,000,000 rows"):
        read(path)


def test_packed_text_is_measured_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "table_from_rows", None)
    (path := tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"1\n" * 10**6) * 51)
    with pytest.raises(InputError, match="50,000,000 rows"):
        read(path)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "categories.parquet", "t.xlsx"])
def test_bytes_that_a_file_expands_to(tmp_path, monkeypatch, name):
    rows = pd.DataFrame({"note": [f"{n % 2}" * 30_000 for n in range(40)], "n": range(40)})
    if name == "t.xlsx":  # it stores equal texts once, and counts them once
        rows["note"] += rows["n"].astype(str)
    rows = rows.astype({"note": "category"}) if name.startswith("categories") else rows
    kind = {"parquet": "parquet", "xlsx": "excel"}.get(name.split(".")[1], "csv")
    getattr(rows, f"to_{kind}")(tmp_path / name, index=False)
    monkeypatch.setattr(sizes, "MOST_BYTES", 1_300_000)
    assert len(read(tmp_path / name)) == 40
    monkeypatch.setattr(sizes, "MOST_BYTES", 1_100_000)
    with pytest.raises(InputError, match="1,100,000 bytes"):
        read(tmp_path / name)


def with_last_row(path, line, length):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.save(plain := path.with_stem("plain"))
    row = f'<row r="{line}"><c t="inlineStr"><is><t>{"x" * length}</t></is></c></row></sheetData>'
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(b"</sheetData>", row.encode()))
    return path


def test_a_cell_of_a_workbook(tmp_path, monkeypatch):
    assert len(read(with_last_row(tmp_path / "t.xlsx", 2, 131_072))) == 1
    with pytest.raises(InputError, match=r"row 2.*131,072"):
        read(with_last_row(tmp_path / "t.xlsx", 2, 131_073))
    path = with_last_row(tmp_path / "t.xlsx", 2, 10**7)
    monkeypatch.setattr(openpyxl, "load_workbook", None)  # it would hold all of that cell
    with pytest.raises(InputError, match="131,072"):
        read(path)


@pytest.mark.slow
def test_the_last_row_of_a_sheet(tmp_path):
    assert read(with_last_row(tmp_path / "t.xlsx", 2**20, 1)).lines.tolist() == [2**20]
    with pytest.raises(InputError, match="1,048,576"):
        read(with_last_row(tmp_path / "t.xlsx", 2**20 + 1, 1))


def test_trainings_in_a_sweep():
    one = {"method": "fedavg", "dp_epsilon": 8}
    assert len(SweepPlan(one | {"seeds": 1000}).trainings) == 1000
    with pytest.raises(InputError, match=r"1,?000"):
        SweepPlan(one | {"seed": list(range(1001))})


def test_domains_and_their_rows():
    sources = [clinic(50, seed) for seed in range(100)]
    assert len(prepared(sources[1:], sources[0]).domains) == 100
    with pytest.raises(InputError, match="limit of 100"):
        prepared(sources, sources[0])
    with pytest.raises(InputError, match="at least 50"):
        prepared(sources[0], clinic(49))


def test_pixels_in_an_image(tmp_path):
    Image.new("1", (8000, 8000), 1).save(tmp_path / "white.png")
    with (tmp_path / "white.png").open("rb") as file:
        assert (decode(file, 8, "white.png") >= 254).all()


def test_a_federations_sites_names_and_days(tmp_path, monkeypatch):
    provisioning = pytest.importorskip("secure_dbfed.deploy.provisioning")
    from secure_dbfed.deploy.kit import Kit

    longest, most = "n" * 48, [f"site{n}" for n in range(128)]
    kits = provisioning.provision(tmp_path / "kits", "127.0.0.1", 65535, [longest, "s"], 360)
    assert Kit.read(kits[longest], "site").card.name == Identity.generate(longest).site
    monkeypatch.setattr(provisioning, "issue", lambda _, __, sites, ___: defaultdict(dict))
    assert len(provisioning.provision(tmp_path / "most", "127.0.0.1", 1, most, 1)) == 129
    for port, sites, days in [
        (65536, most, 1),
        (1, [*most, "more"], 1),
        (1, [longest + "n", "s"], 1),
        (1, most, 361),
    ]:
        with pytest.raises(InputError):
            provisioning.provision(tmp_path / "beyond", "127.0.0.1", port, sites, days)
    assert not (tmp_path / "beyond").exists()
