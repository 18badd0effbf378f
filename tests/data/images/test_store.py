import os
import stat
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from torch import nn

from secure_dbfed.data.images import cache, decoding
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.data.images.store import UNREAD, store_images
from secure_dbfed.errors import InputError
from secure_dbfed.progress import showing_progress
from secure_dbfed.stages.network.features import FeatureExtractor
from tests.data.images.layouts import picture
from tests.gpu.pretend.device import pretend_gpu


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_DBFED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "images"


@pytest.fixture
def files(tmp_path):
    return [picture(tmp_path / f"{i}.bmp", i) for i in range(5)]


@pytest.fixture
def decodings(monkeypatch):
    names, decode = [], decoding.decode

    def counting(file, size, name):
        names.append(name)
        return decode(file, size, name)

    monkeypatch.setattr(decoding, "decode", counting)
    return names


def assert_holds(stored, files):
    for file, position in zip(files, stored.positions, strict=True):
        with Image.open(file) as image:
            assert (stored.store.pixels[position].transpose(1, 2, 0) == np.asarray(image)).all()


def test_every_source_finds_its_own_pixels(tmp_path):
    files = [picture(tmp_path / f"{i}.bmp", i) for i in range(600)]  # several windows of work
    assert_holds(store_images(files, 12), files)


def test_images_are_decoded_once_whatever_their_order_or_repeats(files, decodings):
    first, again = store_images(files, 12), store_images(files[::-1] + files, 12)
    assert len(decodings) == len(again.store) == 5
    assert first.store.key == again.store.key
    assert isinstance(again.store.pixels, np.memmap)
    assert_holds(again, files[::-1] + files)


def test_a_change_that_keeps_the_length_and_the_time_is_noticed(files):
    before, old = store_images(files, 12), files[2].stat()
    picture(files[2], 99)
    os.utime(files[2], ns=(old.st_atime_ns, old.st_mtime_ns))
    assert files[2].stat().st_size == old.st_size
    after = store_images(files, 12)
    assert after.store.key != before.store.key
    assert_holds(after, files)


def test_swapped_names_are_noticed(files):
    store_images(files, 12)
    first, second = files[0].read_bytes(), files[1].read_bytes()
    files[0].write_bytes(second)
    files[1].write_bytes(first)
    assert_holds(store_images(files, 12), files)


def test_the_size_and_the_decoder_are_in_the_key(files, monkeypatch):
    keys = {store_images(files, size).store.key for size in (8, 12)}
    monkeypatch.setattr(decoding, "DECODER", "newer")
    assert len(keys | {store_images(files, 12).store.key}) == 3


def test_a_file_that_changes_midway_is_not_stored_under_its_old_key(files, folder, monkeypatch):
    decode = decoding.decode

    def meddling(file, size, name):
        picture(files[0], 99)
        return decode(file, size, name)

    monkeypatch.setattr(decoding, "decode", meddling)
    with pytest.raises(InputError, match=r"0\.bmp changed while"):
        store_images(files[:1], 12)
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".pixels", lambda content: content[:-1]),
        (".pixels", lambda content: b""),
        (".pixels", lambda content: content + b"\0"),
        (".pixels", lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:]),
        (".pixels", None),
        (".json", lambda content: content[:-5]),
        (".json", lambda content: content.replace(b"[0,1,", b"[0,0,")),
        (".json", lambda content: b"\xff"),
        (".json", None),
    ],
)
def test_a_damaged_cache_is_rebuilt(files, folder, decodings, suffix, damage):
    path = folder / (store_images(files, 12).store.key + suffix)
    content = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(content))
    assert_holds(store_images(files, 12), files)
    assert len(decodings) == 10
    assert path.read_bytes() == content


def test_a_killed_run_leaves_nothing_that_lasts(files, folder):
    path = folder / f"{store_images(files, 12).store.key}.pixels"
    path.rename(path.with_suffix(".tmp"))
    assert_holds(store_images(files, 12), files)
    assert not list(folder.glob("*.tmp"))


def test_runs_at_the_same_time_decode_once(files, decodings):
    with ThreadPoolExecutor(3) as pool:
        for stored in pool.map(lambda _: store_images(files, 12), range(3)):
            assert_holds(stored, files)
    assert len(decodings) == 5


def test_faults_are_told_again_from_the_cache(files, tmp_path):
    files[0].write_text("<html>")
    files[1].write_bytes(files[1].read_bytes()[:100])
    files[2].unlink()
    for _ in range(2):
        stored = store_images([*files, tmp_path], 12)
        assert stored.faults == {
            0: "not an image of a known format",
            1: "damaged",
            2: "missing",
            5: "not a file",
        }
        assert (stored.positions == UNREAD).tolist() == [True, True, True, False, False, True]
        assert len(stored.store) == 2


def test_equal_pixels_are_one_unit_whatever_the_format(files, tmp_path):
    with Image.open(files[0]) as image:
        image.save(tmp_path / "copy.png")
    stored = store_images([*files, tmp_path / "copy.png"], 12)
    units = stored.store.units[stored.positions]
    assert units[0] == units[5]
    assert len(set(units)) == 5


def test_the_set_is_never_in_memory_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    files = [picture(tmp_path / f"{i}.bmp", i, size=(2, 2)) for i in range(800)]
    tracemalloc.start()
    try:
        for _ in ("decoding", "from the cache"):
            stored = store_images(files, 128)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < stored.store.pixels.nbytes / 4


def test_decoding_shows_progress(files, capsys):
    with showing_progress():
        store_images(files, 12)
    assert "Decoding images" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_only_the_owner_can_read_the_cache(files, folder):
    store_images(files, 12)
    paths = [folder.parent, folder, *folder.glob("*.pixels"), *folder.glob("*.json")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600, 0o600]


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("SECURE_DBFED_CACHE")
    monkeypatch.setattr(cache, "user_cache_path", lambda name, _: tmp_path / name)
    (tmp_path / "secure-dbfed").mkdir(0o755)
    assert cache.cache_folder() == tmp_path / "secure-dbfed"
    assert os.name != "posix" or stat.S_IMODE(cache.cache_folder().stat().st_mode) == 0o700


def test_a_cache_that_cannot_be_written_names_the_variable(files, monkeypatch):
    monkeypatch.setenv("SECURE_DBFED_CACHE", str(files[0] / "cache"))
    with pytest.raises(InputError, match="Set SECURE_DBFED_CACHE"):
        store_images(files, 12)


def test_a_full_disk_is_found_before_decoding(files, decodings, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match=r"--image-size 12 .* more than is free"):
        store_images(files, 12)
    assert not decodings


@pytest.mark.parametrize("size", [0, -4, 5000])
def test_the_size_is_bounded(files, size):
    with pytest.raises(InputError, match="--image-size"):
        store_images(files, size)


def test_no_copy_is_left_unless_a_cache_is_named(files, tmp_path, monkeypatch):
    monkeypatch.delenv("SECURE_DBFED_CACHE")
    monkeypatch.setattr(cache, "user_cache_path", lambda name, _: tmp_path / name)
    store = store_images(files, 12).store
    backbone = nn.Sequential(nn.Conv2d(3, 2, 12), nn.Flatten())
    features = FeatureExtractor(backbone, "weights", None)(ImageInputs(store, np.arange(2)))
    assert features.values.shape == (2, 2)
    assert not [path for path in (tmp_path / "secure-dbfed").rglob("*") if path.is_file()]


def test_a_gpu_does_not_take_the_features_that_the_cpu_cached(files):
    backbone, store = (
        nn.Sequential(nn.Conv2d(3, 2, 12), nn.Flatten()),
        store_images(files, 12).store,
    )
    images = ImageInputs(store, np.arange(2))
    FeatureExtractor(backbone, "weights", None)(images)
    with pretend_gpu() as record:
        FeatureExtractor(backbone.to("cuda"), "weights", None)(images)
    assert record.counts["downloads"] == 1
