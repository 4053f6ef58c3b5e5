"""Makes the manual's pictures of the three pages: python -m tests.support.pictures"""

import io
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image

from quantir.cli.main import main
from tests.support import digits
from tests.support.browser import chromium
from tests.support.chips import chip_dump

ROOT = Path(__file__).parents[2]
CHIP = """
version = 2
[primitives.quantize]
[primitives.dequantize]
[primitives.requantize]
[primitives.reshape]
[primitives.conv_integer]
attributes.group = [1]
"""


def break_channel(codes):
    codes[:, 3] ^= 8
    return codes


def write_pages():
    """The report is of a dump in which one channel of the second convolution is wrong."""
    shutil.copytree(digits.FOLDER, "digits")
    model = "digits/model.onnx"
    main(["show", model, "--html", "graph.html"])

    np.savez("inputs.npz", **digits.samples())
    dump = chip_dump(model, digits.samples(), ["sums2_quantized"], change=break_channel)
    np.savez("chip.npz", **dump)
    main(["compare", model, "inputs.npz", "--against", "chip.npz", "--html", "report.html"])

    Path("chip.toml").write_text(CHIP)
    target = ["--target", "chip.toml", "--dim", "batch=1"]
    main(["coverage", "digits", *target, "--html", "coverage.html"])


def take_picture(browser, name, height):
    page = browser.new_page(viewport={"width": 1200, "height": height})
    page.goto(Path(f"{name}.html").absolute().as_uri())
    if name == "graph":
        page.fill("#search", "conv_integer")
        page.press("#search", "Enter")
        page.get_by_text("8 scales").click()
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    small = picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    small.save(ROOT / "docs" / "images" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder), chromium() as browser:
        write_pages()
        for name, height in {"graph": 720, "report": 1180, "coverage": 980}.items():
            take_picture(browser, name, height)
