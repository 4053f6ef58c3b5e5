"""A fault that only a tape has is a mismatch."""

import numpy as np
import pytest

import quantir
from quantir.runtime.native.library import INSTRUCTION_SETS
from quantir.runtime.tapes.linking import Tape
from tests.support.standard import normal, parse

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="only native kernels have tapes")

MODEL = parse("g (float[batch, n] x) => (float[batch, n] y) { e = Tanh(x)  y = Mul(e, x) }")
INPUTS = {"x": normal(1, 8)}


def last_bit(results, kept):
    results[0].view(np.int32).flat[0] ^= 1
    return results


def stale(results, kept):
    return [kept.setdefault(results[0].shape, results[0].copy()).copy()]


def kept_by_the_tape(results, kept):
    return [kept.setdefault(results[0].tobytes(), results[0])]


def only_at(shape):
    return lambda results, kept: last_bit(results, kept) if results[0].shape == shape else results


@pytest.mark.parametrize(
    "fault", [last_bit, stale, kept_by_the_tape, only_at((1, 7)), only_at((2, 8))]
)
def test_a_fault_in_a_replay_is_a_mismatch(fault, monkeypatch):
    dump, replay, kept = quantir.load(MODEL).dump(INPUTS), Tape.__call__, {}
    assert quantir.compare(MODEL, INPUTS).ok
    monkeypatch.setattr(Tape, "__call__", lambda *arguments: fault(replay(*arguments), kept))
    for against in (None, dump):
        kept.clear()
        first = quantir.compare(MODEL, INPUTS, against=against).first_mismatch
        assert (first.name, first.operator) == ("y", "Replay")


def test_inputs_that_the_model_refuses_are_not_tried():
    model = parse("""g (float[n] x, int64[2] sizes) => (float[3, 4] y) {
        e = Exp(x)  y = Reshape(e, sizes)
    }""")
    assert quantir.compare(model, {"x": normal(12), "sizes": [3, 4]}).ok


def test_inputs_that_keep_a_loop_from_ending_are_given_up():
    model = parse("""g (float[2] x) => (y) <bool go = {1}, float end = {5}> {
        start, step = Split <num_outputs = 2> (x)
        y = Loop("", go, start) <body = b (int64 i, bool c, float[1] s) => (on, next) {
            next = Add(s, step) below = Less(next, end) on = Squeeze(below)
        }>
    }""")
    assert quantir.compare(model, {"x": (x := np.float32([0, 1]))}, against={"y": x[1:] * 5}).ok
