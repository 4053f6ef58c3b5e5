import mmap

import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from tests.support.models import assert_identical, make_model
from tests.support.standard import normal, run

X, W = (np.rint(50 * normal(*shape)) for shape in ((1, 40), (40, 3)))  # exact sums in any order


def save(folder, **entries):
    """A model whose weight is in weights.bin. `entries` replace what the model says about it."""
    folder.mkdir(parents=True, exist_ok=True)
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": W})
    (weight,) = model.graph.initializer
    (folder / "weights.bin").write_bytes(weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_runs(path):
    assert_identical(run(path, x=X), [X @ W])


def test_weights_are_mapped_not_copied(tmp_path):
    (op,) = quantir.from_onnx(save(tmp_path)).ops
    owner = op.inputs[1].constant
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_a_relative_path_and_an_unaligned_offset(tmp_path, monkeypatch):
    save(tmp_path, offset=3, length=W.nbytes)
    (tmp_path / "weights.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    monkeypatch.chdir(tmp_path)
    assert_runs("model.onnx")


def test_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    save(blobs)
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "1a2b"), ("weights.bin", "3c4d")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_runs(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "absent.bin' is missing"),
        ({"location": ""}, "is missing"),
        ({"offset": 4}, "too short"),
        ({"offset": -4}, "too short"),
        ({"length": 8}, "needs 480 bytes"),
        ({"offset": "four"}, "not a number"),
    ],
)
def test_bad_places(tmp_path, entries, message):
    with pytest.raises(quantir.ModelError, match=f"tensor 'w'.*{message}"):
        quantir.load(save(tmp_path, **entries))


@pytest.mark.parametrize("location", ["../weights.bin", "link.bin", "{outside}/weights.bin"])
def test_data_outside_the_models_folder(tmp_path, location):
    save(tmp_path)
    path = save(tmp_path / "inner", location=location.format(outside=tmp_path))
    (tmp_path / "inner" / "link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(quantir.ModelError, match="outside the model's folder"):
        quantir.load(path)


def test_a_model_in_memory_has_no_folder(tmp_path):
    with pytest.raises(quantir.ModelError, match="load the model by its path"):
        quantir.load(save(tmp_path).read_bytes())
