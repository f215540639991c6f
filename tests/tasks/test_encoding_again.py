"""A second run of `encode` into the same folder."""

import hashlib
import os
import shutil

import numpy as np
import pytest
import soundfile

import unitjax
from tests.support import AUDIO
from unitjax import UserError
from unitjax.core.outputs import LEDGER


@pytest.fixture(scope="module")
def encoder():
    return unitjax.load_encoder(AUDIO / "hubert.pt", 2, AUDIO / "km.bin", precision="float32")


@pytest.fixture
def encode(encoder, tmp_path):
    """Adds calls until there are so many, encodes them, and gives those held out."""

    def run(calls, **options):
        (tmp_path / "calls").mkdir(exist_ok=True)
        for number in range(calls):
            if not (path := tmp_path / f"calls/{number}.wav").exists():
                write_call(path, number)
        unitjax.encode_corpus(encoder, tmp_path / "calls", tmp_path / "units", **options)
        valid = tmp_path / "units/valid.ids"
        return set(valid.read_text().split()) if valid.exists() else set()

    return run


def write_call(path, seed):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, (4000, 2)), 16_000)


def by_hash(calls, share):
    return {str(x) for x in range(calls) if hashlib.sha256(b"%d" % x).digest()[0] < 256 * share}


def test_the_share_is_remembered_until_another_is_given(encode):
    assert encode(8, valid_share=0.5) == encode(8) == by_hash(8, 0.5)
    assert encode(12) == by_hash(12, 0.5)
    assert encode(12, valid_share=0.75) == by_hash(12, 0.75)
    assert encode(12, valid_share=0) == encode(13) == set()


def test_a_call_held_out_only_to_fill_the_split_stays_there(encode):
    assert not by_hash(2, 0.25) and by_hash(12, 0.25)
    first = encode(2, valid_share=0.25)
    assert len(first) == 1 and encode(12, valid_share=0.25) == first | by_hash(12, 0.25)


def test_the_users_files_are_neither_deleted_nor_replaced(encode, tmp_path):
    encode(3, valid_share=0)
    mine = [tmp_path / "units" / name for name in ("train.unitC", "valid.unitA")]
    for path in mine:
        path.write_text("mine")
    encode(4)
    with pytest.raises(UserError, match=r"valid\.unitA is in the way"):
        encode(4, valid_share=0.5)
    mine.append(tmp_path / "units/train.unitB")
    mine[-1].write_text("mine")
    with pytest.raises(UserError, match=r"train\.unitB is in the way"):
        encode(5)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def rewrite_in_disguise(path):
    before = path.stat()
    write_call(path, 99)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_audio_that_changed_with_the_same_size_and_time_is_encoded_again(encode, encoder, tmp_path):
    encode(1)
    before = (tmp_path / "units/train.unitA").read_text()
    rewrite_in_disguise(tmp_path / "calls/0.wav")
    encode(1)
    after = encoder.encode(tmp_path / "calls/0.wav")["unitA"] + "\n"
    assert (tmp_path / "units/train.unitA").read_text() == after != before


@pytest.mark.parametrize("size", [0, 9, 140])
def test_cut_files_of_an_earlier_run_are_made_again(encode, tmp_path, size):
    held_out, before = encode(4, valid_share=0.5), (tmp_path / "units/train.unitB").read_text()
    for path in (tmp_path / "units/.encoded").iterdir():
        path.write_bytes(path.read_bytes()[:size])
    assert encode(4) == held_out and (tmp_path / "units/train.unitB").read_text() == before


def test_an_earlier_recording_that_has_become_unreadable_is_not_dropped(encode, tmp_path):
    encode(3)
    soundfile.write(tmp_path / "calls/1.wav", np.full((4000, 2), np.nan), 16_000, "FLOAT")
    with pytest.raises(UserError, match="would drop 1"):
        encode(3)


def test_a_folder_of_version_0_2_resumes_and_keeps_its_split(encode, encoder, tmp_path, caplog):
    held_out, folder, units = encode(8, valid_share=0.5), tmp_path / "units", encoder.units
    (folder / LEDGER).unlink()
    shutil.rmtree(folder / ".encoded")
    (folder / ".encoded").mkdir()
    for path in (tmp_path / "calls").iterdir():
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns)]
        key = ascii([path.stem, stamps, units.encoder_digest, units.window, units.centroids_digest])
        np.save(folder / ".encoded" / hashlib.sha256(key.encode()).hexdigest()[:32], np.ones((2, 2, 12), np.uint8))
    rewrite_in_disguise(tmp_path / "calls/0.wav")
    (folder / "train.unitC").write_text("mine")
    with caplog.at_level("INFO", "unitjax"):
        assert encode(9) - {"8"} == held_out
    assert "Encoding 2 of 9" in caplog.text and (folder / "train.unitC").exists()
    assert encode(14) >= held_out  # files that the first run left as they were are encode's too
