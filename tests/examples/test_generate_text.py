import runpy
from itertools import islice

import numpy as np
from onnx.helper import make_node

import quantir
from tests.support.fused import floats
from tests.support.models import MICROSOFT, make_model
from tests.support.plugins import ROOT

PAST = ["past_key_values.0.key", "past_key_values.0.value"]
EMPTY = dict.fromkeys(PAST, np.zeros((1, 1, 0, 8), np.float32))


def decoder(rng):
    nodes = [
        make_node("Gather", ["embedding", "input_ids"], ["qkv"]),
        make_node("ReduceSum", ["attention_mask"], ["sum"]),
        make_node("Cast", ["sum"], ["total"], to=6),
        make_node("Sub", ["total", "one"], ["last"]),
        make_node(
            "GroupQueryAttention",
            ["qkv", "", "", *PAST, "last", "total"],
            ["y", "present.0.key", "present.0.value"],
            domain=MICROSOFT,
            num_heads=2,
            kv_num_heads=1,
        ),
        make_node("MatMul", ["y", "head"], ["logits"]),
    ]
    inputs = dict.fromkeys(["input_ids", "attention_mask"], np.zeros((1, 1), np.int64)) | EMPTY
    shapes = {"input_ids": (1, "new"), "attention_mask": (1, "total")}
    shapes |= dict.fromkeys(PAST, (1, 1, "past", "size"))
    stored = {"embedding": floats(rng, 50, 32), "head": floats(rng, 16, 50), "one": np.int32(1)}
    outputs = ["logits", "present.0.key", "present.0.value"]
    return quantir.load(make_model(nodes, inputs, outputs, stored, shapes=shapes))


def test_the_cache_gives_the_tokens_that_rereading_the_text_does(rng):
    generate = runpy.run_path(str(ROOT / "examples" / "generate_text.py"))["generate"]
    model, text = decoder(rng), [3, 14, 15]
    generated = list(islice(generate(model, text, 8), 10))
    for _ in range(10):
        inputs = {"input_ids": [text], "attention_mask": [[1] * len(text)], **EMPTY}
        text.append(model.run(inputs)["logits"][0, -1].argmax())
    assert generated == text[3:]
    assert len(set(generated)) > 2
