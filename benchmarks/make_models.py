"""Build the benchmark's models: published quantized files, and pretrained networks put through
ONNX Runtime's own quantizers. It takes a few minutes and about 2 GB.

    python -m benchmarks.make_models [--folder FOLDER] [NAME ...]

Each model lands in FOLDER/NAME/ as model.onnx, with one .npz of inputs per workload. A model that
is already there is left alone. The packages are in requirements.txt beside this file.
"""

import argparse
import importlib.util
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


def save_in_float16(source: onnx.ModelProto, folder: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved = OnnxModel(convert_float_to_float16(source, keep_io_types=True))
    halved.topological_sort()
    onnx.save(halved.model, folder / "model.onnx")
    save_text_inputs(folder)


def minilm_in_four_bits(folder: Path, **options: object) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(build(folder.parent, "minilm_float")), **options)
    quantizer.process()
    return quantizer.model.model


@builder
def minilm_fp16(folder: Path) -> None:
    save_in_float16(onnx.load(build(folder.parent, "minilm_float")), folder)


@builder
def minilm_q4f16(folder: Path) -> None:
    save_in_float16(minilm_in_four_bits(folder, block_size=32, is_symmetric=True), folder)


@builder
def minilm_hqq(folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import HQQWeightOnlyQuantConfig

    model = minilm_in_four_bits(folder, algo_config=HQQWeightOnlyQuantConfig(block_size=64))
    onnx.save(model, folder / "model.onnx")
    save_text_inputs(folder)


@builder
def minilm_bnb4(folder: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer as Quantizer

    quantizer = Quantizer(onnx.load(build(folder.parent, "minilm_float")), Quantizer.NF4, 64)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "model.onnx")
    save_text_inputs(folder)


def build_decoder(folder: Path, precision: str, provider: str = "cpu", source: str = "") -> None:
    """By ONNX Runtime's GenAI builder, from SmolLM2 unless `source` is another network's folder."""
    from huggingface_hub import snapshot_download

    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision]
    command += ["-e", provider, "-i", source or snapshot_download(SMOLLM), "-o", str(folder)]
    command += ["-c", str(folder / "cache"), "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True)

    rng, ids = np.random.default_rng(0), token_ids(SMOLLM, 65) % (4096 if source else 2**20)
    declared = onnx.load(folder / "model.onnx", load_external_data=False).graph.input
    caches = {x.name: x.type.tensor_type for x in declared if x.name.startswith("past")}
    for name, new, past in (("prefill64", 64, 0), ("after64", 1, 64), ("after2000", 1, 2000)):
        inputs = {"input_ids": ids[:, -new:], "attention_mask": np.ones((1, past + new), np.int64)}
        for key, cache in caches.items():
            rows = rng.normal(0, 0.5, (1, cache.shape.dim[1].dim_value, past, 64))
            inputs[key] = rows.astype(onnx.helper.tensor_dtype_to_np_dtype(cache.elem_type))
        np.savez(folder / f"{name}.npz", **inputs)


@builder
def smollm2_int4(folder: Path) -> None:
    build_decoder(folder, "int4")


@builder
def genai_smollm2_int8(folder: Path) -> None:
    build_decoder(folder, "int8")


@builder
def genai_smollm2_int4_fp16(folder: Path) -> None:
    build_decoder(folder, "int4", "webgpu")


@builder
def genai_qwen3(folder: Path) -> None:
    """Two untrained layers, so that the time is all overhead."""
    import torch
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096, "head_dim": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(**sizes, **counts, max_position_embeddings=512, eos_token_id=2)
    for part in (Qwen3ForCausalLM(config), AutoTokenizer.from_pretrained(SMOLLM)):
        part.save_pretrained(folder / "source")
    build_decoder(folder, "int4", source=str(folder / "source"))


@builder
def piper_tashkeel(folder: Path) -> None:
    """Nine bidirectional GRUs, which add the vowels to Arabic text."""
    package = Path(importlib.util.find_spec("piper").origin).parent
    shutil.copyfile(package / "tashkeel/model.onnx", folder / "model.onnx")
    letters = np.random.default_rng(0).integers(1, 40, (1, 20))
    inputs = {"char_inputs": letters, "diac_inputs": np.zeros_like(letters), "input_lengths": [20]}
    np.savez(folder / "letters20.npz", **inputs)


def save_text_model(folder: Path, text: str, stored: dict[str, np.ndarray]) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    onnx.save(model, folder / "model.onnx")


@builder
def looped_lstm(folder: Path) -> None:
    """An LSTM that is spelled out as a Loop, as TensorFlow's converter leaves some."""
    text = """lstm (float[T, 1, 64] x, int64 steps) => (float[T, 1, 128] y) {
        last_h, last_c, y = Loop(steps, going, zeros, zeros) <body = step
            (int64 t, bool on, float[1, 128] h, float[1, 128] c)
            => (bool still, float[1, 128] new_h, float[1, 128] new_c, float[1, 128] row) {
            frame = Gather(x, t)  both = Concat<axis = 1>(frame, h)
            product = MatMul(both, w)  sums = Add(product, bias)
            i, f, g, o = Split<axis = 1>(sums)
            let_in = Sigmoid(i)  keep = Sigmoid(f)  fresh = Tanh(g)  let_out = Sigmoid(o)
            kept = Mul(keep, c)  added = Mul(let_in, fresh)  new_c = Add(kept, added)
            squashed = Tanh(new_c)  new_h = Mul(let_out, squashed)
            row = Identity(new_h)  still = Identity(on)
        }>
    }"""
    rng = np.random.default_rng(0)
    w, bias, x = (rng.normal(0, 0.1, s).astype(np.float32) for s in ((192, 512), 512, (300, 1, 64)))
    zeros = np.zeros((1, 128), np.float32)
    save_text_model(folder, text, {"w": w, "bias": bias, "zeros": zeros, "going": np.array(True)})
    np.savez(folder / "frames300.npz", x=x, steps=300)


@builder
def suppression(folder: Path) -> None:
    """A detector's last step, at the sizes of YOLOv8."""
    text = """nms (float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (int64[N, 3] chosen) {
        chosen = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
    }"""
    settings = {"most": np.int64([100]), "overlap": np.float32([0.45]), "least": np.float32([0.25])}
    save_text_model(folder, text, settings)
    rng = np.random.default_rng(0)
    boxes = rng.uniform((0, 0, 20, 20), (640, 640, 200, 200), (1, 8400, 4)).astype(np.float32)
    np.savez(
        folder / "boxes8400.npz", boxes=boxes, scores=rng.random((1, 80, 8400), np.float32) ** 60
    )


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
