"""Task accuracy after quantizing: quantir's quantizer beside NNCF's and ONNX Runtime's.

    python benchmarks/accuracy.py TASK_FOLDER... [--only QUANTIZER] [--option NAME=JSON]

A task's folder holds:

    float.onnx         The model. Its first output is scored.
    calibration.npz    An array for each input, with the samples along the first axis.
    test.npz           Likewise. No quantizer sees these.
    labels.npy         An integer class for each test sample, which gives top-1 accuracy. Or a
                       similarity for each two of them, which gives Spearman's correlation with the
                       cosine of their embeddings: the mean over the tokens of `attention_mask`.

Every file runs in ONNX Runtime: ours with default settings, and the others' in its exact mode,
since their weights can saturate. It needs nncf and scipy besides the `dev` extra.
"""

import argparse
import contextlib
import io
import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from scipy.stats import spearmanr

import quantir
from quantir.oracles.exact_runtime import import_onnxruntime

sys.modules["openvino_telemetry"] = None  # or NNCF would report its use


def batches(path):
    arrays = dict(np.load(path))
    samples = zip(*arrays.values(), strict=True)
    return [dict(zip(arrays, (x[None] for x in sample), strict=True)) for sample in samples]


def has_attention(model):
    """A softmax inside the model. The other two quantizers must be told of it."""
    read = {name for node in model.graph.node for name in node.input}
    return any(node.op_type == "Softmax" and node.output[0] in read for node in model.graph.node)


def by_nncf(model, calibration):
    import nncf

    is_transformer = has_attention(model)
    return nncf.quantize(
        model,
        nncf.Dataset(calibration),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        subset_size=len(calibration),
    )


class Reader:
    def __init__(self, calibration):
        self.batches = iter(calibration)

    def get_next(self):
        return next(self.batches, None)


def by_onnxruntime(model, calibration):
    """With per-channel weights. In a transformer, only the products with a weight."""
    from onnxruntime import quantization

    only_weights = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    is_transformer = has_attention(model)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            Reader(calibration),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["MatMul"] if is_transformer else None,
            extra_options=only_weights if is_transformer else {},
        )
        return onnx.load(result)


def predictions(model, test, *, exact):
    runtime = import_onnxruntime()
    settings = runtime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = runtime.InferenceSession(model.SerializeToString(), settings)
    for batch in test:
        y = session.run(None, batch)[0][0]
        yield batch["attention_mask"][0] @ y if y.ndim == 2 else y


def score(model, test, labels, *, exact):
    y = np.array(list(predictions(model, test, exact=exact)))
    if labels.dtype.kind in "iu":
        return 100 * np.mean(y.argmax(1) == labels)
    y /= np.linalg.norm(y, axis=1, keepdims=True)
    return 100 * spearmanr((y[::2] * y[1::2]).sum(1), labels).statistic


def main():
    options = {}
    quantizers = {
        "float": lambda model, calibration: model,
        "quantir": lambda *given: quantir.quantize(*given, progress=False, **options),
        "nncf": by_nncf,
        "onnxruntime": by_onnxruntime,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", type=Path, metavar="TASK_FOLDER")
    parser.add_argument("--only", choices=quantizers, action="append")
    parser.add_argument("--option", action="append", default=[], help="of quantir.quantize")
    arguments = parser.parse_args()
    for name, _, value in (each.partition("=") for each in arguments.option):
        options[name] = json.loads(value)
    import_onnxruntime().set_default_logger_severity(3)
    logging.disable(logging.WARNING)  # advice, once for each node
    for task in arguments.tasks:
        calibration, test = batches(task / "calibration.npz"), batches(task / "test.npz")
        for name in arguments.only or quantizers:
            model, start = onnx.load(task / "float.onnx"), time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                model = quantizers[name](model, calibration)
            seconds = time.perf_counter() - start
            points = score(model, test, np.load(task / "labels.npy"), exact=name != "quantir")
            print(f"{task.name:20} {name:12} {points:5.1f} points, {seconds:4.0f} s", flush=True)


if __name__ == "__main__":
    main()
