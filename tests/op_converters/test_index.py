"""The index by which a model imports only its own converters."""

import subprocess
import sys

from tests.support import digits
from tests.support.converter_index import INDEX


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)


def pairs(file):
    lines = map(str.split, file.read_text("utf-8").splitlines())
    return {(operator, module) for module, *operators in lines for operator in operators}


def test_the_index_names_every_module_of_its_operators(tmp_path):
    python("-m", "tests.support.converter_index", tmp_path / "index.txt")
    listed = dict(pairs(INDEX))
    current = {pair for pair in pairs(tmp_path / "index.txt") if pair[0] in listed}
    assert pairs(INDEX) == current, "run make converter-index"


def test_a_model_imports_only_its_own_converters_but_finds_one_that_the_index_lacks():
    code = f"""
import sys, quantir
from quantir.op_converters import registry
quantir.load({str(digits.MODEL)!r})
assert not any(name.startswith("quantir.op_converters.dialects") for name in sys.modules)
del registry._modules()["", "Det"]
assert registry.converters_of("", "Det")
"""
    python("-c", code)
