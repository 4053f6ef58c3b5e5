"""Libraries that call onnxruntime, unedited, on real models. `pytest -m clients` runs these."""

import importlib
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import quantir
from quantir.runtime.engine import Engine

pytestmark = pytest.mark.clients

SENTENCES = ["The cat sat on the mat.", "Quantized models are small, and mostly right.", "Yes"]
MINILM = "Xenova/all-MiniLM-L6-v2"
GENERATORS = {
    "distilgpt2": ("ORTModelForCausalLM", "distilbert/distilgpt2"),
    "t5": ("ORTModelForSeq2SeqLM", "google-t5/t5-small"),
    "whisper": ("ORTModelForSpeechSeq2Seq", "openai/whisper-tiny"),
}
NEW_TOKENS = 8


@contextmanager
def on_quantir(least_runs=1):
    """Inside the patch, with a count of the runs that reach each runtime's engine."""
    ours, theirs = [], []

    def counting(calls, run):
        return lambda self, *arguments: calls.append(self) or run(self, *arguments)

    native = onnxruntime.capi.onnxruntime_pybind11_state.InferenceSession
    with pytest.MonkeyPatch.context() as changes, quantir.patch_onnxruntime():
        changes.setattr(Engine, "run", counting(ours, Engine.run))
        for method in (name for name in dir(native) if name.startswith("run")):
            changes.setattr(native, method, counting(theirs, getattr(native, method)))
        yield
    assert len(ours) >= least_runs
    assert not any(session.inputs_meta for session in theirs)  # the options' probes have no inputs


def assert_same_embeddings(embed):
    theirs = embed()
    with on_quantir():
        ours = embed()
    assert ours.shape == (len(SENTENCES), 384)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)  # sums are taken in another order


def test_fastembed():
    fastembed = importlib.import_module("fastembed")
    hub = importlib.import_module("huggingface_hub")
    folder = hub.snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
    description = fastembed.common.model_description
    fastembed.TextEmbedding.add_custom_model(
        MINILM, description.PoolingType.MEAN, True, description.ModelSource(hf=MINILM), dim=384
    )

    def embed():
        model = fastembed.TextEmbedding(MINILM, specific_model_path=folder)
        return np.stack(list(model.embed(SENTENCES)))

    assert_same_embeddings(embed)


def test_sentence_transformers():
    library = importlib.import_module("sentence_transformers")

    def embed():
        file = {"file_name": "onnx/model.onnx"}
        model = library.SentenceTransformer(MINILM, backend="onnx", model_kwargs=file)
        return model.encode(SENTENCES, normalize_embeddings=True)

    assert_same_embeddings(embed)


def prompt(kind, name):
    transformers = importlib.import_module("transformers")
    if kind == "whisper":
        seconds = np.arange(32_000) / 16_000
        chirp = np.sin(2 * np.pi * 300 * seconds**2)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        features = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
        return {**features, "language": "en"}
    text = "translate English to German: The house is wonderful, and so is the garden."
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")


@pytest.mark.parametrize("use_io_binding", [False, True])
@pytest.mark.parametrize("kind", GENERATORS)
def test_optimum_generates(kind, use_io_binding, cache):
    class_name, name = GENERATORS[kind]
    model_class = getattr(importlib.import_module("optimum.onnxruntime"), class_name)
    folder = cache.mkdir(f"optimum-{kind}")
    if not any(folder.glob("*.onnx")):
        model_class.from_pretrained(name, export=True).save_pretrained(folder)

    def generate():
        model = model_class.from_pretrained(folder, use_io_binding=use_io_binding)
        return model.generate(
            **prompt(kind, name),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            return_dict_in_generate=True,
            output_logits=True,
        )

    theirs = generate()
    with on_quantir(least_runs=NEW_TOKENS):
        ours = generate()
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    logits, expected = np.stack(ours.logits), np.stack(theirs.logits)
    # Sums are taken in another order, so the error goes with the largest logit.
    np.testing.assert_allclose(logits, expected, atol=2e-5 * np.abs(expected).max())


def test_the_manuals_examples_run():
    page = Path(__file__).parents[3] / "docs/replacing-onnxruntime.md"
    examples = re.findall(r"^```py\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert examples
    for code in examples:
        exec(compile(code, page.name, "exec"), {})
