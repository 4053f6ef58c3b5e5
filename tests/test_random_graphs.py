"""Every way to compute a random quantized network agrees, within the bound that the docs state."""

import numpy as np
import onnx
import pytest

import quantir
from quantir.importer.pipeline import import_as_written
from quantir.runtime.interpreter import Interpreter
from tests.support.kernel_builds import all_builds, load_with
from tests.support.models import assert_identical
from tests.support.quantized import Sampler, assert_within_one_step
from tests.support.random_graphs import RandomNetwork


@pytest.fixture(params=range(40))
def network(request):
    return RandomNetwork(Sampler(request.param))


def results(source, inputs, **options):
    return list(quantir.load(source, **options).run(inputs).values())


def test_the_networks_are_not_degenerate():
    networks = [RandomNetwork(Sampler(seed)) for seed in range(40)]
    stages = [y for network in networks for y in results(network.whole(), network.inputs)]
    assert np.mean([len(np.unique(y)) > 4 for y in stages]) > 0.85


def test_passes_other_than_fusion_change_nothing(network):
    model = network.whole()
    as_written = Interpreter(import_as_written(model))(list(network.inputs.values()))
    assert_identical(results(model, network.inputs, kernels="numpy", fuse_qdq=False), as_written)


def test_every_build_of_the_native_kernels_gives_numpy_s_codes(network):
    for model in (network.whole(), network.model()):  # with one output, more of it is fused
        expected = results(model, network.inputs, kernels="numpy")
        for library in all_builds().values():
            assert_identical(load_with(library, model).run(network.inputs).values(), expected)


def test_the_integer_export_is_identical_after_re_import(network):
    exported = quantir.export(network.whole(), form="integer")
    onnx.checker.check_model(exported, full_check=True)
    assert_identical(results(exported, network.inputs), results(network.whole(), network.inputs))


def test_fusion_and_the_qdq_export_move_each_stage_by_at_most_one_step(network):
    whole = quantir.load(network.whole()).run(network.inputs)
    for index, expected in enumerate(whole.values()):
        stage, inputs = network.stage(index, whole)
        for source in (stage, quantir.export(stage)):
            for fuse_qdq in (False, True):
                assert_within_one_step(*results(source, inputs, fuse_qdq=fuse_qdq), expected)
