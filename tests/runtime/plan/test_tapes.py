"""A replayed run gives the bits of a run step by step, whatever its inputs are."""

import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantir
from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.passes.driver import run_passes
from quantir.runtime.passes.loop_states import fix_stored_states
from quantir.runtime.tapes import linking, segments
from quantir.runtime.tapes import store as tapes
from tests.support import digits, fuzz_corpus
from tests.support.histories import check_history, without_tapes
from tests.support.models import Case, assert_identical
from tests.support.random_programs import RandomProgram
from tests.support.standard import parse

f32 = np.float32
WARM_UP = 2


def stepwise(model, inputs):
    return list(without_tapes(model).run(inputs).values())


def check(model, inputs):
    assert_identical(model.run(inputs).values(), stepwise(model, inputs))


def warmed(source, inputs):
    model = quantir.load(source, kernels="native")
    for _ in range(WARM_UP):
        model.run(inputs)
    return model


@pytest.fixture
def replays(monkeypatch):
    """For each replay, its number of steps and of whole rounds."""
    found, replay = [], linking.replay

    def counted(steps, *others):
        done = replay(steps, *others)
        found.append((len(steps), done // (len(steps) or 1)))
        return done

    monkeypatch.setattr(linking, "replay", counted)
    return found


def reordered(x, rng):
    return rng.permutation(x.ravel()).reshape(x.shape) if isinstance(x, np.ndarray) else x


def outcome(run):
    try:
        return [(x.dtype, x.shape, x.tobytes()) for x in run() if isinstance(x, np.ndarray)]
    except quantir.QuantirError as error:
        return str(error)


def test_no_tape_remembers_the_data_of_its_first_run(rng, replays):
    for source, inputs in fuzz_corpus.every_primitive():
        try:
            model = warmed(source, inputs)
        except quantir.QuantirError:
            continue
        if all(op.primitive.deterministic for op in model.graph.walk()):
            other = {name: reordered(x, rng) for name, x in inputs.items()}
            replayed = outcome(lambda: model.run(other).values())  # noqa: B023
            assert replayed == outcome(lambda: stepwise(model, other)), str(model.graph)  # noqa: B023
    assert len(replays) > 1000


def test_a_network_is_one_replay_from_its_first_run(replays):
    model = quantir.load(digits.MODEL, kernels="native")
    for count in (3, 5, 3, 1):
        check(model, {"pixels": digits.samples(9)["pixels"][-count:]})
    assert len(replays) == 4


def test_inputs_that_were_one_array_may_be_two(rng):
    b, x = ir.Builder(), rng.normal(size=(4, 4)).astype(f32)
    first, second = (b.input(name, f32, x.shape) for name in "ab")
    graph = b.finish({"y": b.matmul(b.sub(first, b.mul(second, 2)), second)})
    check(warmed(graph, {"a": x, "b": x}), {"a": x + 1, "b": x * 3})


def test_results_are_new_arrays_and_threads_share_a_tape():
    model = warmed(digits.MODEL, digits.samples(2))
    batches = [{"pixels": x} for x in np.split(digits.samples(64)["pixels"], 32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, batches))
    for batch, result in zip(batches, results, strict=True):
        assert_identical(result.values(), stepwise(model, batch))


def test_a_small_view_of_an_input_does_not_end_a_tape(rng, replays):
    b = ir.Builder()
    x = b.input("x", f32, [4, 6])
    graph = b.finish({"a": b.emit(p.EXP, x), "b": b.transpose(x, (1, 0)), "c": b.add(x, 1)})
    model = warmed(graph, {"x": rng.random((4, 6), f32)})
    replays.clear()
    check(model, {"x": rng.random((4, 6), f32)})
    assert len(replays) == 1


def test_a_bad_index_is_still_refused_by_name():
    b = ir.Builder(ir.Origin("Gather", name="embed"))
    rows = b.gather(b.constant(np.eye(4, dtype=f32)), b.input("ids", np.int64, [2]), 0)
    model = warmed(b.finish({"y": b.emit(p.EXP, rows)}), {"ids": [0, 1]})
    check(model, {"ids": [-4, 3]})
    with pytest.raises(quantir.InputError, match="embed"):
        model.run({"ids": [0, 4]})


def test_sizes_that_come_from_the_data_are_read_on_each_run():
    b, x = ir.Builder(), np.arange(12, dtype=f32)
    doubled, start = b.mul(b.input("x", f32, [12]), 2), b.input("start", np.int64, [1])
    graph = b.finish({"y": b.emit(p.EXP, b.slice(doubled, 0, start, b.add(start, 4)))})
    check(warmed(graph, {"x": x, "start": [1]}), {"x": x, "start": [5]})


def test_a_short_loop_follows_its_lengths(rng):
    x, w, r = (rng.normal(size=s).astype(f32) for s in ((9, 2, 5), (2, 24, 5), (2, 24, 6)))
    attributes = {"hidden_size": 6, "direction": "bidirectional"}
    case = Case("LSTM", x, w, r, None, np.int32([9, 4]), fed=(0, 4), outputs=3, **attributes)
    model = warmed(case.model, case.inputs)
    for lengths in ([3, 9], [9, 9], [5, 2], [9, 0], [0, 0], [5, 2], [9, 4]):
        check(model, {"x0": reordered(x, rng), "x4": lengths})


def test_a_growing_cache_is_one_replay(rng, replays):
    b, w = ir.Builder(), rng.normal(size=(8, 8)).astype(f32)
    x, past = b.input("x", f32, [1, 8]), b.input("past", f32, ["length", 8])
    for _ in range(3):
        x = b.emit(p.TANH, b.matmul(x, b.constant(w)))
    present = b.concat([past, x], 0)
    x = b.reduce(present, p.Reduction.MEAN, [0], keepdims=True)
    model = quantir.load(b.finish({"present": present, "y": b.matmul(x, b.constant(w))}))
    inputs = {"x": w[:1], "past": w[:0]}
    for _ in range(12):
        replays.clear()
        check(model, inputs)
        inputs = dict(zip(("past", "x"), stepwise(model, inputs), strict=True))
    assert len(replays) == 1


@pytest.mark.parametrize("lengths", [None, [40, 7, 0]])
@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_is_one_replay(operator, gates, lengths, rng, replays):
    x, w, r = (
        rng.normal(size=s).astype(f32) for s in ((40, 3, 5), (1, 6 * gates, 5), (1, 6 * gates, 6))
    )
    case = Case(operator, x, w, r, None, lengths and np.int32(lengths), outputs=2, hidden_size=6)
    actual = case.quantir()
    assert [rounds for _, rounds in replays] == [1, 40, 1]  # with what is before and after it
    for ours, theirs in zip(actual, case.quantir(kernels="numpy"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)  # tanh and the sums differ in last bits


COUNTER = """counter (int64 trips, int64 last, float[2] a, float[2] b)
    => (float[2] c, float[2] d, float[N, 2] rows) {
    going = Constant<value = bool {1}>()
    c, d, rows = Loop(trips, going, a, b) <body = body (int64 i, bool on, float[2] x, float[2] y)
        => (bool more, float[2] u, float[2] v, float[2] row) {
            more = Less(i, last)
            number = Cast<to = 1>(i)
            u = Add(y, number)
            v = %s
            row = Identity(x)
    }>
}"""


@pytest.mark.parametrize("second", ["Neg(x)", "Identity(y)", "Identity(x)"])
@pytest.mark.parametrize(("trips", "last"), [(50, 99), (10**6, 30), (50, 0), (50, 49)])
def test_a_loop_stops_where_it_should_and_may_swap_its_states(second, trips, last):
    source = parse(COUNTER % second)
    inputs = {"trips": trips, "last": last, "a": [1, 2], "b": [3, 5]}
    expected = quantir.load(source, kernels="numpy").run(inputs).values()
    assert_identical(warmed(source, inputs).run(inputs).values(), expected)


SLICER = """g (int64 trips, float[40] x, float[1] a) => (float[1] total, float[n, 1] rows) {
    total, rows = Loop(trips, , a) <body = step (int64 i, bool go, float[1] sum)
        => (bool more, float[1] next, float[1] row) {
            more = Identity(go)
            one = Constant<value_ints = [1]>()
            start = Reshape(i, one)
            end = Add(start, one)
            piece = Slice(x, start, end)
            next = Add(sum, piece)
            row = Identity(next)
    }>
}"""


@pytest.mark.parametrize("trips", [3, 40])
def test_a_slice_by_the_iterations_number_moves_on(trips, rng):
    inputs = {"trips": trips, "x": rng.integers(99, size=40).astype(f32), "a": [0]}
    rows = warmed(parse(SLICER), inputs).run(inputs)["rows"]
    np.testing.assert_array_equal(rows[:, 0], inputs["x"][:trips].cumsum())


@pytest.mark.posix
def test_a_replayed_loop_keeps_to_its_limit_and_can_be_interrupted():
    source = parse(COUNTER.replace("Identity(x)", "Neg(x)") % "Neg(x)")
    inputs = {"trips": 2**40, "last": 2**40, "a": [1, 2], "b": [3, 5]}
    with pytest.raises(quantir.LimitError, match="loop_iterations=1000"):
        quantir.load(source, limits=quantir.Limits(loop_iterations=1000)).run(inputs)
    model = quantir.load(source, limits=quantir.Limits(loop_iterations=2**40))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            model.run(inputs)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("seed", range(40))
def test_no_history_changes_a_result(seed):
    source, inputs = RandomProgram(seed).case()
    check_history(quantir.load(source, kernels="native"), inputs, np.random.default_rng(seed))


def test_a_result_that_follows_from_shapes_is_the_callers_to_change():
    b = ir.Builder()
    x = b.input("x", np.int64, ["n"])
    positions = b.arange(b.dim(x, 0))
    model = quantir.load(b.finish({"y": b.add(x, positions), "at": positions, "n": b.shape(x)}))
    for _ in range(WARM_UP):
        results = model.run({"x": [10, 10, 10]})
        assert [y.tolist() for y in results.values()] == [[10, 11, 12], [0, 1, 2], [3]]
        for y in results.values():
            y += 100


def test_a_state_that_grows_in_the_first_iteration_is_not_broadcast():
    model = quantir.load(parse("""g (int64 trips, int64[n] x, int64[1] first) => (int64[n] y) {
        y = Loop(trips, , first) <body = step (int64 i, bool go, int64[m] s)
            => (bool more, int64[n] next) {
                more = Identity(go)  total = ReduceSum(s)  next = Add(x, total)
        }>
    }"""))  # fmt: skip
    for length in (4, *range(5, 45), 4, 4, 4):
        y = model.run({"trips": 2, "x": np.arange(length), "first": [100]})["y"]
        assert y[0] == 100 * length + sum(range(length))


def test_tapes_keep_to_their_bound_however_many_shapes_come(monkeypatch, replays):
    monkeypatch.setattr(tapes, "KEPT_BYTES", 100_000)
    b = ir.Builder()
    x = b.input("x", f32, ["n"])
    positions = b.cast(b.arange(b.dim(x, 0)), np.dtype(f32))
    model = quantir.load(b.finish({"y": b.add(x, b.sub(b.unsqueeze(positions, [1]), positions))}))
    warmed(model.graph, {"x": [1]})
    tracemalloc.start()
    for length in range(40, 88):  # small enough for numpy to allocate, which is what is traced
        for _ in range(WARM_UP):
            model.run({"x": np.ones(length, f32)})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert replays
    assert held < 400_000  # with the caches of shapes. All the tapes would hold 800 kB of distances


def test_a_small_result_does_not_keep_its_source():
    b = ir.Builder()
    model = quantir.load(b.finish({"y": b.slice(b.emit(p.EXP, b.input("x", f32, [999])), 0, 0, 1)}))
    for _ in range(WARM_UP):
        assert model.run({"x": np.zeros(999, f32)})["y"].base is None


@pytest.mark.parametrize("also_given_out", [False, True])
def test_producers_write_straight_into_a_concatenation(rng, also_given_out, monkeypatch):
    b, window = ir.Builder(), p.Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))
    x, w = b.input("x", f32, ["n", 4, 6, 6]), b.constant(rng.normal(size=(20, 4, 3, 3)), f32)
    y = b.emit(p.CONV, x, w, window=window, group=1)
    pooled = b.emit(p.MAX_POOL, x, window=window)
    outputs = {"joined": b.concat([y, pooled, b.emit(p.EXP, pooled)], 1)}
    model = quantir.load(b.finish(outputs | ({"y": y} if also_given_out else {})))
    parts, link = [], segments.link
    monkeypatch.setattr(segments, "link", lambda *given: parts.append(given[-1]) or link(*given))
    for count in (1, 3, 2):
        check(model, {"x": rng.normal(size=(count, 4, 6, 6)).astype(f32)})
    assert [len(each) for each in parts] == [2 - also_given_out] * 3


def test_weights_that_a_loop_only_hands_on_are_packed_once():
    model = quantir.load(parse("""g (int64 trips, float[1, 2] x) =>
        (float[1, 2] y, float[2, 2] same) <float[2, 2] w = {1, 2, 3, 4}> {
        same, y = Loop(trips, , w, x) <body = step (int64 i, bool go, float[2, 2] m, float[1, 2] s)
            => (bool more, float[2, 2] kept, float[1, 2] next) {
                more = Identity(go)  kept = Identity(m)  next = MatMul(s, m)
        }>
    }"""))  # fmt: skip
    y, same = model.run({"trips": 2, "x": [[1, 1]]}).values()
    assert (y.tolist(), same.tolist()) == ([[22, 32]], [[1, 2], [3, 4]])
    (loop,) = (op for op in run_passes(model.graph, [fix_stored_states]).ops if op.subgraphs())
    assert loop.attributes["carried"] == 1


def test_a_stored_state_that_does_not_fit_a_body_that_never_runs():
    model = quantir.load(parse("""g (int64 trips, float[3] x) => (float[3] y)
        <float[2] w = {1, 2}> {
        same, y = Loop(trips, , w, x) <body = step (int64 i, bool go, float[n] m, float[3] s)
            => (bool more, float[n] kept, float[3] next) {
                more = Identity(go)  kept = Identity(m)  next = Add(s, m)
        }>
    }"""))  # fmt: skip
    assert model.run({"trips": 0, "x": [1, 2, 3]})["y"].tolist() == [1, 2, 3]


def test_an_empty_batch_costs_no_later_run_its_tape(rng, replays):
    b = ir.Builder()
    x = b.input("x", f32, ["n", 2])
    joined = b.concat([b.matmul(x, b.constant(np.eye(2, dtype=f32))), x], 1)
    model = quantir.load(b.finish({"y": b.slice(joined, 1, 1, 3)}))
    for count in (2, 0, 3):
        replays.clear()
        x = rng.random((count, 2), f32)
        np.testing.assert_array_equal(model.run({"x": x})["y"], x[:, ::-1], strict=True)
    assert replays == [(3, 1)]


def test_a_view_into_an_empty_concatenation():
    b = ir.Builder()
    x = b.input("x", f32, ["n", 2])
    model = quantir.load(b.finish({"y": b.slice(b.concat([x, x], 1), 1, 2, 4)}))
    assert model.run({"x": np.zeros((0, 2), f32)})["y"].shape == (0, 2)


def test_the_indices_that_tapes_keep_count_toward_their_bound(monkeypatch):
    monkeypatch.setattr(tapes, "KEPT_BYTES", 200_000)
    b = ir.Builder()
    operands = b.input("x", f32, [1, "n"]), b.constant([0, 2, 0, 2]), b.constant(0, f32)
    model = quantir.load(b.finish({"y": b.emit(p.PAD, *operands, mode=p.PadMode.REFLECT)}))
    tracemalloc.start()
    for length in range(20_000, 20_020):
        model.run({"x": np.ones((1, length), f32)})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500_000  # each length has 80 kB of them
