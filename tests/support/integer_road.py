"""Takes a float model to integer hardware, and says how near it then is."""

import numpy as np

import quantir
from tests.support.float_networks import check_standard
from tests.support.microcontroller import run_micro
from tests.support.models import relative_error


def arrives(original, batches, *, inputs=None, in_micro=True, **options):
    """The quantized model, and the decibels of its first output in integer arithmetic."""
    inputs = inputs or batches[0]
    options = {"target_db": 0, **options}  # so that nothing is widened to hide a poor form
    model = quantir.quantize(original, batches, integer_only=True, **options)
    check_standard(model)
    shapes = {name: x.shape for name, x in inputs.items()}
    graph = quantir.lower(model, shapes=shapes)
    assert not graph.floats
    assert not graph.overflows
    ours, exact = (next(iter(quantir.load(x).run(inputs).values())) for x in (graph, original))
    if in_micro:
        file = quantir.export_tflite(model, shapes=shapes)
        np.testing.assert_array_equal(run_micro(file, inputs)[0], ours)
    return model, -20 * np.log10(relative_error(ours, exact))
