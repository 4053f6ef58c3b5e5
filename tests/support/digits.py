"""The bundled digit classifier."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "examples" / "digits"
MODEL, FLOAT_MODEL, INPUTS = (
    str(FOLDER / name) for name in ("model.onnx", "float.onnx", "inputs.npz")
)


def samples(count=8):
    with np.load(INPUTS) as file:
        return {"pixels": file["pixels"][:count]}
