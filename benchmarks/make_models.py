"""Build the benchmark's models: published quantized files, and pretrained networks put through
ONNX Runtime's own quantizers. It takes a few minutes and about 800 MB.

    python -m benchmarks.make_models [--folder FOLDER] [NAME ...]

Each model lands in FOLDER/NAME/ as model.onnx, with one .npz of inputs per workload. A model that
is already there is left alone. The packages are in requirements.txt beside this file.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as ortq

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTOS = ["chelsea", "coffee", "astronaut", "rocket", "hubble_deep_field", "retina"]
TEXT = "Integer arithmetic is exact, so two correct runtimes have no reason to disagree. " * 12

BUILDERS: dict[str, Callable[[Path], None]] = {}


def builder(function: Callable[[Path], None]) -> Callable[[Path], None]:
    BUILDERS[function.__name__] = function
    return function


def build(root: Path, name: str) -> Path:
    """Return the model's file, building its folder first if it is missing."""
    folder = root / name
    if not folder.exists():
        partial = root / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        BUILDERS[name](partial)
        partial.rename(folder)
    return folder / "model.onnx"


def photo(name: str) -> np.ndarray:
    from skimage import data, transform

    pixels = transform.resize(getattr(data, name)(), (224, 224), anti_aliasing=True)
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], dtype=np.float32)


def token_ids(repo: str, count: int) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_truncation()
    return np.array([tokenizer.encode(TEXT).ids[:count]], dtype=np.int64)


def save_photo_inputs(folder: Path) -> None:
    np.savez(folder / "batch1.npz", pixels=photo("chelsea"))


def save_text_inputs(folder: Path) -> None:
    for count in (16, 128):
        ids = token_ids(MINILM, count)
        np.savez(
            folder / f"tokens{count}.npz",
            input_ids=ids,
            attention_mask=np.ones_like(ids),
            token_type_ids=np.zeros_like(ids),
        )


def export_classifier(network: object, folder: Path) -> None:
    import torch

    raw = folder / "raw.onnx"
    torch.onnx.export(
        network.eval(),
        (torch.from_numpy(photo("chelsea")),),
        raw,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    ortq.quant_pre_process(raw, folder / "model.onnx", skip_symbolic_shape=True)
    raw.unlink()
    save_photo_inputs(folder)


class PhotoReader(ortq.CalibrationDataReader):
    def __init__(self) -> None:
        self.batches = ({"pixels": photo(name)} for name in PHOTOS)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def quantize_classifier(source: str, folder: Path, **options: object) -> None:
    model = build(folder.parent, source)
    ortq.quantize_static(model, folder / "model.onnx", PhotoReader(), per_channel=True, **options)
    save_photo_inputs(folder)


QOPERATOR = {"quant_format": ortq.QuantFormat.QOperator, "activation_type": ortq.QuantType.QUInt8}


@builder
def resnet50_float(folder: Path) -> None:
    from transformers import ResNetForImageClassification

    export_classifier(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), folder)


@builder
def resnet50_qoperator(folder: Path) -> None:
    quantize_classifier("resnet50_float", folder, **QOPERATOR)


@builder
def resnet50_qdq(folder: Path) -> None:
    quantize_classifier("resnet50_float", folder, quant_format=ortq.QuantFormat.QDQ)


@builder
def mobilenetv2_float(folder: Path) -> None:
    """The real architecture with seeded, untrained weights: for speed and parity, not accuracy."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    network = MobileNetV2ForImageClassification(config).train()
    batch = torch.from_numpy(np.concatenate([photo(name) for name in PHOTOS]))
    with torch.no_grad():
        for _ in range(3):  # settle the batch-norm statistics, or the activations vanish
            network(batch)
    export_classifier(network, folder)


@builder
def mobilenetv2_qoperator(folder: Path) -> None:
    quantize_classifier("mobilenetv2_float", folder, **QOPERATOR)


@builder
def minilm_float(folder: Path) -> None:
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), folder / "model.onnx")
    save_text_inputs(folder)


@builder
def minilm_dynamic(folder: Path) -> None:
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), folder / "model.onnx")
    save_text_inputs(folder)


@builder
def minilm_fused(folder: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    source = build(folder.parent, "minilm_float")
    fused = optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    ortq.quantize_dynamic(fused.model, folder / "model.onnx", extra_options=options)
    save_text_inputs(folder)


@builder
def minilm_int4_blockwise(folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = onnx.load(build(folder.parent, "minilm_float"))
    source = onnx.version_converter.convert_version(source, 21)
    source.ir_version = 10
    quantizer = MatMulNBitsQuantizer(source, block_size=32, quant_format=ortq.QuantFormat.QDQ)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "model.onnx")
    save_text_inputs(folder)


@builder
def kokoro_dynamic(folder: Path) -> None:
    published = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    shutil.copyfile(published, folder / "model.onnx")
    np.savez(
        folder / "phonemes12.npz",
        input_ids=np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 0]], dtype=np.int64),
        style=np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        speed=np.ones(1, dtype=np.float32),
    )


@builder
def smollm2_int4(folder: Path) -> None:
    import onnxruntime
    from huggingface_hub import snapshot_download

    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    command += ["-i", snapshot_download(SMOLLM), "-o", str(folder), "-c", str(folder / "cache")]
    subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    ids = token_ids(SMOLLM, 65)
    past = [value.name for value in session.get_inputs() if value.name.startswith("past")]
    prefill = {"input_ids": ids[:, :64], "attention_mask": np.ones((1, 64), np.int64)}
    prefill |= {name: np.zeros((1, 3, 0, 64), np.float32) for name in past}
    present = session.run([name.replace("past_key_values", "present") for name in past], prefill)
    decode = {"input_ids": ids[:, 64:], "attention_mask": np.ones((1, 65), np.int64)}
    np.savez(folder / "prefill64.npz", **prefill)
    np.savez(folder / "decode1.npz", **decode, **dict(zip(past, present, strict=True)))


@builder
def distilbert_dynamic(folder: Path) -> None:
    from transformers import AutoModelForSequenceClassification

    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    network = AutoModelForSequenceClassification.from_pretrained(repo, attn_implementation="eager")
    ids = token_ids(MINILM, 128)  # the two models share a vocabulary
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    export_and_quantize_dynamically(network, inputs, folder, "tokens128", ["MatMul", "Gather"])


@builder
def whisper_encoder_dynamic(folder: Path) -> None:
    from transformers import WhisperModel

    network = WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    features = np.random.default_rng(0).normal(0, 0.5, (1, 80, 3000)).astype(np.float32)
    inputs = {"input_features": features}
    export_and_quantize_dynamically(network.encoder, inputs, folder, "seconds30", ["MatMul"])


@builder
def piper_dynamic(folder: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    source = hf_hub_download("rhasspy/piper-voices", voice)
    ortq.quantize_dynamic(source, folder / "model.onnx", weight_type=ortq.QuantType.QUInt8)
    phonemes = np.random.default_rng(0).integers(10, 60, (1, 60))
    scales = np.array([0, 1, 0], np.float32)  # no noise, so that the length is the same every time
    np.savez(folder / "phonemes60.npz", input=phonemes, input_lengths=[60], scales=scales)


def export_and_quantize_dynamically(
    network: object, inputs: dict[str, np.ndarray], folder: Path, workload: str, types: list[str]
) -> None:
    import torch

    raw = folder / "raw.onnx"
    torch.onnx.export(
        network.eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        raw,
        input_names=list(inputs),
        dynamic_axes={name: {0: "batch"} for name in inputs},
        opset_version=17,
        dynamo=False,
    )
    ortq.quantize_dynamic(raw, folder / "model.onnx", op_types_to_quantize=types)
    raw.unlink()
    np.savez(folder / f"{workload}.npz", **inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BUILDERS))
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/quantir-models")
    arguments = parser.parse_args()
    for model_name in arguments.names or BUILDERS:
        print(build(arguments.folder, model_name), flush=True)
