import shlex
import sys

import mslex
import pytest

from secure_dbfed.errors import command


def test_a_windows_path_gets_windows_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command("--resume", r"runs\first") == r"secure-dbfed --resume runs\first"
    assert command("--resume", r"C:\My runs\a") == r'secure-dbfed --resume "C:\My runs\a"'


@pytest.mark.parametrize(("platform", "split"), [("win32", mslex.split), ("linux", shlex.split)])
@pytest.mark.parametrize("word", ["R&D", "it's", "50% (new)", "a b\\", ""])
def test_a_printed_command_splits_into_its_words(monkeypatch, platform, split, word):
    monkeypatch.setattr(sys, "platform", platform)
    assert split(command(word)) == ["secure-dbfed", word]
