import os
import pickle
import pickletools
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unitjax
from tests.support import DIALOGUE
from unitjax import UserError
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.inert import plain
from unitjax.interop.torch_file import TorchFile
from unitjax.tasks.dialogue.task import Dialogue


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def body(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def legacy_file(path, offset, shape, strides):
    """PyTorch's older format: one tensor over a storage of the numbers 0 to 5."""
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("key") + text("cpu") + b"K\x06NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + body(offset) + body(shape) + body(strides) + b"tR."
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    path.write_bytes(header + tensor + pickle.dumps(["key"], 2) + struct.pack("<Q6f", 6, *range(6)))
    return TorchFile(path)


def test_the_legacy_format_with_offsets_and_strides(tmp_path):
    file = legacy_file(tmp_path / "old.pt", 1, (2, 2), (1, 3))
    assert file.array(file.root).tolist() == [[1, 4], [2, 5]]


@pytest.mark.parametrize(
    "view", [(0, (2, 2), (1, 5)), (5, (2,), (1,)), (0, (2,), (-1,)), (-1, (2,), (1,)), (0, (10**9,), (0,))]
)
def test_a_tensor_that_reaches_outside_its_storage_is_refused(tmp_path, view):
    file = legacy_file(tmp_path / "old.pt", *view)
    with pytest.raises(UserError, match="damaged tensor"):
        file.array(file.root)


def test_nothing_in_a_pickle_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"model": Payload()}))
    with pytest.raises(UserError, match="not a fairseq checkpoint"):
        unitjax.load(tmp_path / "model.pt")
    assert not (tmp_path / "marker").exists()


class Node:
    def __init__(self, **state):
        self.__dict__.update(state)


def test_namespaces_and_omegaconf_trees_unwrap(tmp_path):
    tree = Node(_content={"model": Node(_val=Node(dropout=0.5))})
    tree._content["model"]._parent = tree
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + pickle.dumps(tree, 2)[2:])
    assert plain(plain(TorchFile(tmp_path / "model.pt").root)["model"]) == {"dropout": 0.5}


@given(st.integers(0, 30_000), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_file_loads_or_is_refused_cleanly(tmp_path_factory, place, junk, cut):
    data = bytearray((DIALOGUE / "dlm1.pt").read_bytes())
    data[place : None if cut else place + len(junk)] = junk
    path = tmp_path_factory.mktemp("damaged") / "model.pt"
    path.write_bytes(data)
    try:
        assert "embedding" in Dialogue.from_fairseq(FairseqCheckpoint(path), DIALOGUE / "bin").params
    except UserError as error:
        assert "model.pt" in str(error)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="Git LFS pointer"):
        unitjax.load(tmp_path / "model.pt")


@pytest.mark.parametrize(("name", "delayed"), [("dlm5", True), ("dlm4", False)])
def test_an_old_checkpoint_loads_from_its_weights_and_its_old_option_names(name, delayed):
    expected = Dialogue.from_fairseq(FairseqCheckpoint(DIALOGUE / f"{name}.pt"), DIALOGUE / "bin")
    old = FairseqCheckpoint(DIALOGUE / f"{name}.pt")
    old.settings = {
        "criterion": "duration_cross_multichannel_cross_entropy",
        "data": "/checkpoint/gone",
        "shift_duration_target": str(delayed),
        "decoder_attention_heads": 4,
        "decoder_layers": 6,
    }
    loaded = Dialogue.from_fairseq(old, DIALOGUE / "bin")
    config = loaded.manifest["config"]
    assert config["loss"]["delayed_duration_target"] is delayed and config["loss"]["duration_prediction"]
    assert (config["model"]["decoder_layers"], config["model"]["decoder_cross_layers"]) == (3, 2)
    np.testing.assert_equal(loaded.params, expected.params)


def test_missing_or_foreign_dictionaries_are_refused(tmp_path):
    with pytest.raises(UserError, match="needs the dictionaries"):
        unitjax.load(DIALOGUE / "dlm5.pt", DIALOGUE / "text")
    (tmp_path / "dict.unitA.txt").write_text("0 1\n")
    with pytest.raises(UserError, match="has 5 symbols, but"):
        unitjax.load(DIALOGUE / "dlm5.pt", tmp_path)
