"""A config that a run wrote, and that has lost its end, never trains without its ε."""

import json
import tomllib

import pytest
import tomli_w

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.config.files import END
from secure_dbfed.config.stated import settings_of
from secure_dbfed.sweeps.plan import SweepPlan
from tests.runs.small_runs import on_file, train_until

COLUMNS = {"target": "größe", "sensitive": ["sex"], "bins": {"age": [30, 50]}}
TEXTS = {
    "train": TrainConfig(**COLUMNS, dp_epsilon=10).to_toml(),
    "sweep": SweepPlan(COLUMNS | {"dp_epsilon": [1, 8]}).to_toml(),
    "adapt": TrainConfig(**COLUMNS, method="adapt", scaling="log").to_toml(),
}


def read(folder, content):
    (folder / "config.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return settings_of(folder / "config.toml")


@pytest.mark.parametrize("kind", TEXTS)
def test_a_cut_at_any_byte_is_refused(tmp_path, kind):
    whole = TEXTS[kind].encode().rstrip()
    for size in range(1, len(whole)):
        with pytest.raises(InputError, match="lost its end"):
            read(tmp_path, whole[:size])
    assert read(tmp_path, whole)["bins"] == COLUMNS["bins"]


def test_an_empty_config_is_refused_in_a_run_and_named_elsewhere(tmp_path, caplog):
    assert read(tmp_path, "") == {} and "is empty" in caplog.text
    (tmp_path / "run.json").write_text(json.dumps({"settings": {"dp_epsilon": 8}}))
    with pytest.raises(InputError, match="lost its end"):
        read(tmp_path, "")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + "rounds = 7\n",
        lambda text: "# mine\nrounds = 7\n" + text.replace("seed = 0\n", ""),
        lambda text: "\ufeff" + (text + "rounds = 7").replace("\n", "\r\n"),
        lambda text: tomli_w.dumps(tomllib.loads(text) | {"rounds": 7}),
        lambda text: text[: text.index("dp_engine")] + f"rounds = 7\n{END}",
    ],
)
def test_an_edited_config_is_read(tmp_path, edit):
    settings = read(tmp_path, edit(TrainConfig(dp_epsilon=8).to_toml()))
    assert (settings["rounds"], settings["dp_epsilon"]) == (7, 8)


@pytest.mark.parametrize(
    "text",
    [
        "# Written by me\nrounds = 2",
        'format_version = 2\nmethod = "dbfed"\nmodel = "mlp"\nrounds = 2\n',
    ],
)
def test_a_config_written_by_hand_is_read(tmp_path, text):
    assert read(tmp_path, text) == tomllib.loads(text)


def test_resume_writes_a_cut_config_again(tmp_path):
    config = train_until(3, on_file(tmp_path), tmp_path / "run") / "config.toml"
    whole = config.read_bytes()
    config.write_bytes(whole[: whole.index(b"rounds")])
    secure_dbfed.resume(config.parent)
    assert config.read_bytes() == whole
