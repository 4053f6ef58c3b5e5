"""The package's names, which are imported on first use."""

import subprocess
import sys
from pathlib import Path


def test_names_and_submodules_appear_on_first_use():
    code = """if True:
        import sys, quantir
        assert dir(quantir) == sorted(quantir.__all__)
        assert not hasattr(quantir, "absent") and not hasattr(quantir, "__main__")
        assert "onnx" not in sys.modules
        assert quantir.runtime.engine.Engine and quantir.importer.loading.read_model
        from quantir import *
        assert load is quantir.model.load
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
