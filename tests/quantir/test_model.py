"""A `Model` in a long-lived program: threads, ownership of arrays, pickling, memory and Ctrl-C."""

import gc
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import quantir
from quantir.runtime.engine import Engine
from tests.support import digits
from tests.support.models import assert_identical, make_model, tensor_info

pytestmark = pytest.mark.filterwarnings("error")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(params=["numpy", "native"])
def kernels(request):
    return request.param


def test_eight_threads_get_the_serial_results(kernels):
    model = quantir.load(digits.MODEL, kernels=kernels)
    batches = [digits.samples(count) for count in range(1, 360, 3)]
    expected = [model.run(batch)["logits"] for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        assert_identical([result["logits"] for result in pool.map(model.run, batches)], expected)


def test_outputs_share_memory_with_nothing(kernels):
    nodes = [
        helper.make_node("Identity", ["x"], ["input"]),
        helper.make_node("Identity", ["w"], ["weight"]),
        helper.make_node("Add", ["x", "w"], ["sum"]),
        helper.make_node("Identity", ["sum"], ["same"]),
        helper.make_node("Flatten", ["sum"], ["view"], axis=0),
    ]
    x, names = np.ones((128, 128), np.float32), ["input", "weight", "sum", "same", "view"]
    model = quantir.load(make_model(nodes, {"x": x}, names, {"w": x * 2}), kernels=kernels)
    first = model.run({"x": x})
    for marker, array in enumerate(first.values()):
        array[...] = marker + 10
    second = model.run({"x": x * 5})
    assert [np.unique(array).tolist() for array in first.values()] == [[10], [11], [12], [13], [14]]
    assert [np.unique(array).tolist() for array in second.values()] == [[5], [2], [7], [7], [7]]
    assert np.all(x == 1)
    assert x.flags.writeable


def test_any_onnx_tensor_can_be_an_output(kernels):
    proto, inputs = onnx.load(digits.MODEL), digits.samples()
    model = quantir.load(proto, kernels=kernels)
    names = [node.output[0] for node in proto.graph.node]
    everything = model.run(inputs, outputs=names[::-1])
    assert list(everything) == names[::-1]
    for name in names:
        assert_identical(model.run(inputs, outputs=[name]).values(), [everything[name]])
    with pytest.raises(quantir.InputError, match="no tensor 'logit'; it has logits"):
        model.run(inputs, outputs=["logit"])


def test_a_model_and_its_graph_pickle(kernels):
    model, inputs = quantir.load(digits.MODEL, kernels=kernels), digits.samples()
    copy, graph = pickle.loads(pickle.dumps((model, model.graph)))
    assert copy.kernels == model.kernels
    for other in (copy, quantir.load(graph)):
        assert_identical(other.run(inputs).values(), model.run(inputs).values())


@on_linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking beside a thread
def test_a_fork_works_while_another_thread_prepares_outputs(monkeypatch):
    model, inputs = quantir.load(digits.MODEL), digits.samples()
    first, second = (node.output for node in onnx.load(digits.MODEL).graph.node[:2])
    compile_graph, inside, forked = Engine.compile, threading.Event(), threading.Event()

    def compile_slowly(engine, graph):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return compile_graph(engine, graph)

    monkeypatch.setattr(Engine, "compile", compile_slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.run, inputs, first)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=model.run, args=(inputs, second))
        child.start()
        forked.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def resident_bytes(field="RssAnon"):
    with open("/proc/self/status") as status:
        return 1024 * int(status.read().split(f"{field}:")[1].split()[0])


@on_linux
def test_memory_is_flat_over_10000_calls(kernels):
    model = quantir.load(digits.MODEL, kernels=kernels)
    batches = [digits.samples(count) for count in (1, 1, 1, 1, 1, 1, 2, 2, 2, 40)]

    def after(calls):
        for call in range(calls):
            model.run(batches[call % len(batches)])
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    (blocks, resident), (later_blocks, later_resident) = after(500), after(10_000)
    assert later_blocks - blocks < 500  # a leak of one object per call would be 10,000
    assert later_resident - resident < 2 << 20


def test_ctrl_c_stops_a_long_run(tmp_path):
    x = np.ones((256, 256), np.float32)
    flag, count = np.array(True), np.array(0)
    body = helper.make_graph(
        [helper.make_node("MatMul", ["a", "a"], ["b"])],
        "body",
        [tensor_info("i", count), tensor_info("go", flag), tensor_info("a", x)],
        [tensor_info("go", flag), tensor_info("b", x)],
    )
    loop = helper.make_node("Loop", ["", "", "x"], ["y"], body=body)
    onnx.save(make_model([loop], {"x": x}, ["y"]), tmp_path / "endless.onnx")
    code = """if True:
        import signal, sys
        from quantir.cli.main import main
        from quantir.runtime.limits import Limits
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def announce(self, limit, amount, what):
            if limit == "loop_iterations" and what.startswith("a loop of"):  # it begins
                print("running", flush=True)
        Limits.check = announce
        sys.exit(main(["run", "endless.onnx", "--random"]))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "")
        finally:
            process.kill()
    assert process.returncode == 130


def long_chain(count):
    kinds = [("Add", ["one"]), ("Transpose", []), ("Abs", []), ("Mul", ["one"])]
    nodes = [
        helper.make_node(kinds[i % 4][0], [f"t{i}", *kinds[i % 4][1]], [f"t{i + 1}"])
        for i in range(count)
    ]
    x = np.zeros((2, 2), np.float32)
    return make_model(nodes[::-1], {"t0": x}, [f"t{count}"], {"one": np.float32(1)}), {"t0": x}


def test_a_graph_of_50000_nodes_needs_no_recursion():
    proto, inputs = long_chain(50_000)
    model = quantir.load(proto)
    assert np.all(model.run(inputs)["t50000"] == 12_500)
    assert len(pickle.loads(pickle.dumps(model.graph)).ops) == 50_000


def test_the_work_of_loading_grows_linearly():
    def calls_to_load(count):
        proto, calls = long_chain(count)[0], []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            quantir.load(proto)
        finally:
            sys.setprofile(None)
        return len(calls)

    calls_to_load(8)  # imports the converters
    assert calls_to_load(3200) < 8.2 * calls_to_load(400)


@on_linux
def test_3_gb_of_external_data_are_not_copied_into_memory(tmp_path, kernels):
    rows, width = 3 << 20, 1024
    with (tmp_path / "table.bin").open("wb") as file:  # sparse, so it takes no disk space
        file.seek((rows - 1) * width)
        file.write(bytes(range(256)) * 4)
    table = TensorProto(name="table", data_type=TensorProto.UINT8, dims=[rows, width])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    nodes = [
        helper.make_node("DequantizeLinear", ["table", "scale"], ["real"]),
        helper.make_node("Gather", ["real", "ids"], ["y"]),
    ]
    inputs = {"ids": np.array([0, rows - 1])}
    proto = make_model(nodes, inputs, ["y"], {"scale": np.float32(0.5)})
    proto.graph.initializer.append(table)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    before = resident_bytes("VmRSS")
    tracemalloc.start()
    try:
        model = quantir.load(tmp_path / "model.onnx", kernels=kernels)
        result = model.run(inputs)["y"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result[:, 255], [0, 127.5])
    assert max(peak, resident_bytes("VmRSS") - before) < 64 << 20
