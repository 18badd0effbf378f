"""A download that fails is explained by its cause. No test here reaches the hub."""

import errno

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from torch import nn

from secure_dbfed.errors import InputError
from secure_dbfed.models.pretrained import load_backbone
from secure_dbfed.models.spec import HUB_NAMES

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
    def fail(*_):
        raise error

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(InputError, match=f"{cause}.*--pretrained") as refusal:
        load_backbone(nn.Identity(), "resnet18", name)
    assert ("Check the name" in str(refusal.value)) == (cause == "Check the name")
