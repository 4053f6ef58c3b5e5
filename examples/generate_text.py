"""Generate text greedily, token by token, from one loaded decoder model with a key-value cache.

The folder holds model.onnx, tokenizer.json and genai_config.json, as ONNX Runtime GenAI's model
builder writes them. This needs the `tokenizers` package, version 1 or later.

    python examples/generate_text.py FOLDER "The capital of France is"
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

import quantir


def generate(model: quantir.Model, prompt: Sequence[int], head_size: int) -> Iterator[int]:
    """The likeliest next token, again and again."""
    cache = {
        info.name: np.zeros((1, info.shape[1], 0, head_size), info.dtype)
        for info in model.inputs
        if info.name.startswith("past_key_values.")
    }
    takes_positions = any(info.name == "position_ids" for info in model.inputs)
    new, total = list(prompt), len(prompt)
    while True:
        inputs = {"input_ids": [new], "attention_mask": np.ones((1, total), np.int64), **cache}
        if takes_positions:
            inputs["position_ids"] = np.arange(total - len(new), total)[None]
        outputs = model.run(inputs)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        new, total = [int(outputs["logits"][0, -1].argmax())], total + 1
        yield new[0]


def main() -> None:
    from tokenizers import Tokenizer  # noqa: PLC0415 (`generate` works without it)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="stop after this many")
    arguments = parser.parse_args()
    for name in ("model.onnx", "tokenizer.json", "genai_config.json"):
        if not (arguments.folder / name).is_file():
            parser.error(f"'{arguments.folder}' has no {name}")

    config = json.loads((arguments.folder / "genai_config.json").read_bytes())["model"]
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or arguments.tokens < 0:
        parser.error("the prompt cannot be empty, nor --tokens negative")
    model = quantir.load(arguments.folder / "model.onnx")

    stops = np.ravel(config["eos_token_id"])
    tokens = islice(generate(model, prompt, config["decoder"]["head_size"]), arguments.tokens)
    stream = tokenizer.decode_stream(prompt)  # a character can span several tokens
    print(arguments.prompt, end="", flush=True)
    for token in takewhile(lambda token: token not in stops, tokens):
        print(stream.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
