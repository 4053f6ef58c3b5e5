"""Accuracy of quantir's quantizer beside ONNX Runtime's, and the cost of per-channel activations.

    python benchmarks/quantization.py [FOLDER] [--model NAME] [--match TEXT] [--time-only]

FOLDER holds resnet50_float and minilm_float. Both quantizers calibrate on the same 24 samples and
are scored on 24 others, as the signal-to-noise ratio of the output against the float model's.
It needs scikit-image and tokenizers 1 or later besides the `dev` extra.
"""

import argparse
import contextlib
import io
import logging
import pydoc_data.topics
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from skimage import data, transform
from tokenizers import Tokenizer

import quantir
from quantir.comparison.exact_runtime import exact_session, import_onnxruntime

SAMPLES = 24
ROUNDS = 40
PHOTOS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket")

PER_CHANNEL = {"per_channel_activations": True}
OURS = {
    "defaults": {},
    "no bias correction": {"bias_correction": False},
    "equalized": {"equalize": True},
    "percentile": {"method": "percentile"},
    "entropy": {"method": "entropy"},
    "mse": {"method": "mse"},
    "per channel": PER_CHANNEL,
    "per channel, percentile": {**PER_CHANNEL, "method": "percentile"},
    "per channel, entropy": {**PER_CHANNEL, "method": "entropy"},
    "per channel, mse": {**PER_CHANNEL, "method": "mse"},
}
# Like quantir, these leave attention in floats and do not quantize what a matrix product gives.
FLOAT_RESULTS = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
THEIRS = {
    "min-max": ("MinMax", False),
    "percentile": ("Percentile", False),
    "entropy": ("Entropy", False),
    "min-max, tuned": ("MinMax", True),
    "percentile, tuned": ("Percentile", True),
}


def crops(rng):
    """Random squares of 40% to 100% of a photograph's shorter side."""
    photos = [getattr(data, name)() for name in PHOTOS]
    for index in range(2 * SAMPLES):
        photo = photos[index % len(photos)]
        side = int(min(photo.shape[:2]) * rng.uniform(0.4, 1))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        pixels = transform.resize(photo[top : top + side, left : left + side], (224, 224))
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixels": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def passages(rng):
    """128 tokens each of Python's language reference, which comes with the interpreter."""
    settings = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")  # they cut at 128
    tokenizer = Tokenizer.from_file(settings).compile()
    words = " ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split()
    for start in rng.choice(len(words) // 128, 2 * SAMPLES, replace=False) * 128:
        ids = np.array([tokenizer.encode(" ".join(words[start : start + 128])).ids], np.int64)
        ones = np.ones_like(ids)
        yield {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}


WORKLOADS = {
    "resnet50_float": (crops, None),
    "minilm_float": (passages, ["Gather", "MatMul"]),  # the operators that "tuned" is limited to
}


class Reader:
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def quantized_by_onnxruntime(path, batches, method, tuned, op_types):
    import_onnxruntime()
    from onnxruntime import quantization

    model = onnx.load(path)
    if model.opset_import[0].version < 13:  # per-channel weights need it
        model = onnx.version_converter.convert_version(model, 13)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            Reader(batches),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            op_types_to_quantize=op_types if tuned else None,
            extra_options=dict(FLOAT_RESULTS) if tuned else {},
        )
        return onnx.load(result)


def outputs_in_onnxruntime(model, batches):
    """With no rewrites, QDQ is computed as written, so no sum saturates."""
    session = exact_session(model, {})
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def outputs_in_quantir(model, batches):
    loaded = quantir.load(model)
    return np.concatenate([next(iter(loaded.run(batch).values())) for batch in batches])


def decibels(actual, expected):
    noise = np.square(actual - expected, dtype=float).sum()
    return 10 * np.log10(np.square(expected, dtype=float).sum() / noise)


def compare_accuracy(path, calibration, held_out, op_types, match):
    expected = outputs_in_onnxruntime(onnx.load(path), held_out)

    def row(title, model, outputs):
        ratio = decibels(outputs(model, held_out), expected)
        print(f"  {title:36}{ratio:6.1f} dB{model.ByteSize() / 1e6:7.1f} MB", flush=True)

    for name, options in OURS.items():
        if match in (title := f"quantir, {name}"):
            row(title, quantir.quantize(path, calibration, **options), outputs_in_quantir)
    for name, (method, tuned) in THEIRS.items():
        if match in (title := f"onnxruntime, {name}"):
            try:
                model = quantized_by_onnxruntime(path, calibration, method, tuned, op_types)
            except ValueError as error:  # its histograms cannot take some tensors
                print(f"  {title:36}failed: {error}", flush=True)
            else:
                row(title, model, outputs_in_onnxruntime)


def compare_time(path, batch, threads):
    """The two models take turns, so that a busy moment on the machine slows both."""
    quantized = (quantir.quantize(path, [batch], **options) for options in ({}, PER_CHANNEL))
    models = [quantir.load(model, threads=threads) for model in quantized]
    seconds = np.zeros((ROUNDS + 1, 2))
    for turn, times in enumerate(seconds):
        for index in (0, 1) if turn % 2 else (1, 0):
            start = time.perf_counter()
            models[index].run(batch)
            times[index] = time.perf_counter() - start
    whole, channels = seconds[1:].T * 1000  # the first round warms up
    low, median, high = statistics.quantiles(channels / whole)
    print(
        f"  {models[0].kernels} kernels: per tensor {np.median(whole):.1f} ms,"
        f" per channel {np.median(channels):.1f} ms,"
        f" ratio {median:.2f} (quartiles {low:.2f} and {high:.2f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default="~/.cache/quantir-models")
    parser.add_argument("--model", choices=WORKLOADS, action="append")
    parser.add_argument("--match", default="", help="only the rows whose title has this text")
    parser.add_argument("--time-only", action="store_true")
    parser.add_argument("--threads", type=int, default=2, help="for the timing")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # ONNX Runtime's advice, once for each node
    for name in arguments.model or WORKLOADS:
        print(name, flush=True)
        path = arguments.folder.expanduser() / name / "model.onnx"
        make_samples, op_types = WORKLOADS[name]
        samples = list(make_samples(np.random.default_rng(0)))
        if not arguments.time_only:
            compare_accuracy(path, samples[:SAMPLES], samples[SAMPLES:], op_types, arguments.match)
        if not arguments.match:
            compare_time(path, samples[0], arguments.threads)


if __name__ == "__main__":
    main()
