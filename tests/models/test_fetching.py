"""A download that fails is explained by its cause. No test here reaches the hub."""

import errno

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from torch import nn

from secure_dbfed.errors import InputError
from secure_dbfed.models import hub
from secure_dbfed.models.pretrained import load_backbone
from secure_dbfed.models.spec import HUB_NAMES
from secure_dbfed.storage import read_mapping
from tests.runs.albums import dinov2_weights

BUILT_IN = HUB_NAMES["resnet18"]


@pytest.mark.parametrize(
    ("name", "error", "offline", "cause"),
    [
        (BUILT_IN, errors.LocalEntryNotFoundError("x"), False, "cannot be reached"),
        ("own/name", errors.LocalEntryNotFoundError("x"), False, "cannot be reached"),
        (BUILT_IN, errors.LocalEntryNotFoundError("x"), True, "HF_HUB_OFFLINE is set"),
        (BUILT_IN, OSError(errno.ENOSPC, "No space left"), False, "No space left"),
        (BUILT_IN, errors.EntryNotFoundError("x"), False, "Try again"),
        ("own/name", errors.EntryNotFoundError("x"), False, "Check the name"),
    ],
)
def test_only_a_name_that_may_be_wrong_is_doubted(monkeypatch, name, error, offline, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(InputError, match=f"{cause}.*--pretrained") as refusal:
        load_backbone(nn.Identity(), "resnet18", name)
    assert ("Check the name" in str(refusal.value)) == (cause == "Check the name")


def test_a_revision_is_pinned_and_all_files_are_of_one_commit(tmp_path, monkeypatch):
    model = tmp_path / "models--own--name"
    for part in ("refs", "snapshots"):
        (model / part).mkdir(parents=True)
    commits = {"main": "a" * 40, "first": "b" * 40}
    for branch, commit in commits.items():
        (model / "refs" / branch).write_text(commit)
        dinov2_weights(model / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delattr(huggingface_hub.file_download, "_hf_hub_download_to_cache_dir")
    for source in ("own/name@first", f"own/name@{commits['first']}"):
        assert hub.fetch("own/name", source, 14).revision == commits["first"]

    def read_and_move_on(*arguments):
        (model / "refs/main").write_text(commits["first"])
        return read_mapping(*arguments)

    monkeypatch.setattr(hub, "read_mapping", read_and_move_on)
    assert hub.fetch("own/name", "own/name", 14).revision == commits["main"]
