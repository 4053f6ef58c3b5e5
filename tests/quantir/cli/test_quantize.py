import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import quantir
from quantir.cli.main import main
from quantir.quantizer import DataFolder
from tests.support.float_networks import Net
from tests.support.models import make_model

DIGITS = Path(__file__).parents[3] / "examples" / "digits"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGITS / "float.onnx", tmp_path)
    Path("data").mkdir()
    for index, part in enumerate(np.split(np.load(DIGITS / "inputs.npz")["pixels"], 3)):
        np.savez(f"data/{index}.npz", pixels=part)


def quantize(arguments):
    return main(["quantize", "float.onnx", "-o", "out.onnx", *arguments.split()])


def test_it_writes_the_model_and_a_summary(capsys):
    assert quantize("--data data") == 0
    assert onnx.load("out.onnx") == quantir.quantize("float.onnx", "data")
    text = capsys.readouterr().out
    for part in ("Size: 15.9 kB ->", "2 Conv", "Stayed in float: nothing", "2 batches of", " dB"):
        assert part in text


def test_every_option_reaches_the_quantizer():
    flags = (
        "--data data --method percentile --percentile 99 --per-channel-activations --symmetric"
        " --activations int8 --format qoperator --align output --align MaxPool=none --equalize"
        " --no-bias-correction --reduce-range --exclude classify"
    )
    assert quantize(flags) == 0
    assert onnx.load("out.onnx") == quantir.quantize(
        "float.onnx", "data", method="percentile", percentile=99, per_channel_activations=True,
        symmetric=True, activations="int8", format="qoperator", align={"MaxPool": "none"},
        equalize=True, bias_correction=False, reduce_range=True, exclude=["classify"],
    )  # fmt: skip


def test_saved_ranges_replace_the_data():
    assert quantize("--data data --save-ranges ranges.json") == 0
    expected = Path("out.onnx").read_bytes()
    Path("out.onnx").unlink()
    assert quantize("--ranges ranges.json") == 0
    assert Path("out.onnx").read_bytes() == expected


def test_images(rng):
    Path("scans").mkdir()
    Image.fromarray(rng.integers(256, size=(20, 30), dtype=np.uint8)).save("scans/a.png")
    assert quantize("--data scans") == quantize("--data scans --image-mean 0.5") == 2
    assert quantize("--data scans --image-size 8x8 --image-mean 0.5 --image-deviation 2") == 0
    images = DataFolder("scans", mean=0.5, deviation=2)
    assert onnx.load("out.onnx") == quantir.quantize("float.onnx", images)
    assert quantize("--data data --evaluate scans --image-mean 0 --image-deviation 1") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --data"),
        ("--data nowhere", "'nowhere' does not exist"),
        ("--data data --align Concat=best", "not 'best'"),
        ("--data data -o float.onnx", "a file of their own"),
        ("--data data --save-ranges absent/ranges.json", "cannot write"),
        ("--data data --evaluate nowhere", "no evaluation data"),
        ("--data data -o absent/out.onnx", "cannot write"),
        ("--data data -o out.tflite", "--integer-only"),
        ("--scheme dynamic --evaluate data -o data/0.npz", "a file of their own"),
        ("--scheme dynamic --save-ranges ranges.json", "only the static scheme"),
        ("--data data --percentile 99.999", "belongs to the method 'percentile'"),
        ("--scheme weights --no-bias-correction", "belongs to the scheme 'static'"),
        ("--data data --image-mean 0.5", "need images"),
        ("--scheme dynamic --image-size 8", "need images"),
        ("--data data --integer-only --target-db 90", "out of reach even with 16 bits"),
        ("--ranges float.onnx", "cannot read ranges"),
    ],
)
def test_a_failure_leaves_the_old_files(arguments, message, capsys):
    Path("out.onnx").write_text("old")
    assert quantize(arguments) == 2
    assert message in capsys.readouterr().err
    assert Path("out.onnx").read_text() == "old"
    assert Path("float.onnx").read_bytes() == (DIGITS / "float.onnx").read_bytes()


def test_skipped_files_are_named(capsys):
    Path("data/labels\x1b.txt").touch()
    assert quantize("--data data") == 0
    assert capsys.readouterr().err == (
        "quantir: warning: skipped in 'data', as hidden or not .npz, .npy or an image:"
        " 'labels\\x1b.txt'\n"
    )


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--scheme dynamic --full-range", {"scheme": "dynamic", "full_range": True}),
        (
            "--scheme weights --weight-bits 4 --block-size 16 --data data --evaluate data",
            {"scheme": "weights", "weight_bits": 4, "block_size": 16, "batches": "data"},
        ),
        (
            "--data data --evaluate data --sixteen-bit classify --error-compensation --no-rank",
            {"batches": "data", "sixteen_bit": ["classify"], "error_compensation": True},
        ),
        ("--data data --target-db 45", {"batches": "data", "target_db": 45}),
        ("--data data --integer-only", {"batches": "data", "integer_only": True}),
    ],
)
def test_the_schemes_and_their_flags(flags, options):
    assert quantize(flags) == 0
    assert onnx.load("out.onnx") == quantir.quantize("float.onnx", **options)


def test_a_stream_into_a_file_with_several_scales(capsys):
    net, x = Net(), np.ones((1, 4), np.float32)
    net("Add", "next", "state", net("MatMul", "a", "x", np.eye(4)))
    net("Concat", "y", net("Mul", "boxes", "next", 100.0), net("Sigmoid", "scores", "a"), axis=1)
    onnx.save(make_model(net.nodes, {"x": x, "state": x}, ["y", "next"], net.stored), "in.onnx")
    Path("steps").mkdir()
    for step in range(5):
        np.savez(f"steps/{step}.npz", x=x)
    flags = "--data", "steps", "--integer-only", "--state", "next=state", "--method", "minmax"
    assert main(["quantize", "in.onnx", *flags, "-o", "q.onnx"]) == 0
    assert main(["export", "q.onnx", "--io", "int8", "-o", "q.tflite"]) == 0
    lines = capsys.readouterr().out.replace(", ", ",").splitlines()
    rows = (words for words in map(str.split, lines) if words[:1] in (["input"], ["output"]))
    spans = {row[1]: float(row[3]) * 255 for row in rows}
    expected = {"x": 1, "state": 5, "next": 5, "y[:,0:4]": 500, "y[:,4:8]": 1 / (1 + np.exp(-1))}
    assert spans == pytest.approx(expected)
