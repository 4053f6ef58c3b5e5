"""Runs a quantized classifier on handwritten digits that it was not trained on."""

from pathlib import Path

import numpy as np

import quantir

HERE = Path(__file__).parent
SHADES = " .:+*#@"
SHOWN = 8
PER_ROW = 4


def picture(pixels, answer, label):
    """Lines of equal width: the digit, two characters to a pixel, and what the model made of it."""
    shades = np.rint(pixels * (len(SHADES) - 1)).astype(int)
    lines = ["".join(SHADES[shade] * 2 for shade in row) for row in shades]
    verdict = "right" if answer == label else f"not {label}"
    return [*lines, f"reads {answer}: {verdict}".center(len(lines[0]))]


def main():
    pixels = np.load(HERE / "inputs.npz")["pixels"]
    labels = np.load(HERE / "labels.npy")

    model = quantir.load(HERE / "model.onnx")
    answers = model.run({"pixels": pixels})["logits"].argmax(axis=1)

    print(f"An 8-bit convolutional network, on {model.kernels} kernels:\n{model}\n")
    pictures = [picture(pixels[i, 0], answers[i], labels[i]) for i in range(SHOWN)]
    for start in range(0, SHOWN, PER_ROW):
        for lines in zip(*pictures[start : start + PER_ROW], strict=True):
            print("   ".join(lines).rstrip())
        print()
    right = answers == labels
    print(f"Held-out accuracy: {right.sum()} of {right.size} ({right.mean():.1%})")


if __name__ == "__main__":
    main()
