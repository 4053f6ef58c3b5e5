from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import onnxruntime
import pytest

import quantir
from quantir.runtime.plan.stopping import TerminatedError, stopping_when
from tests.support.standard import parse

ENDLESS = quantir.Limits(loop_iterations=2**62)


def loop(body):
    return parse(f"""g (int64 n, float x) => (float y) {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, float s) => (bool c, float t) {{ {body} }}>
    }}""")


@pytest.mark.parametrize("body", ["t = Sin(s)", "t = Identity(s)"])
def test_another_thread_stops_an_endless_loop(body):
    looping, polls = Event(), count()

    class Options(onnxruntime.RunOptions):
        def __getattribute__(self, name):
            if name == "terminate" and next(polls) == 100:
                looping.set()
            return super().__getattribute__(name)

    session, options = quantir.InferenceSession(loop(body), limits=ENDLESS), Options()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(session.run, None, {"n": 2**61, "x": 1.0}, options)
        started = looping.wait(60)
        options.terminate = True
        assert started
        with pytest.raises(TerminatedError, match="terminate"):
            run.result()
    with pytest.raises(TerminatedError):
        session.run(None, {"n": 0, "x": 1.0}, options)
    options.terminate = False
    assert session.run(None, {"n": 0, "x": 1.0}, options) == [1]


@pytest.mark.parametrize("nested", [False, True])
def test_a_run_can_stop_after_any_step(nested):
    nodes = "a = Sin(s) b = Sin(a) d = Sin(b) e = Sin(d) t = Sin(e)"
    model = loop(nodes) if nested else parse(f"g (int64 n, float s) => (float t) {{ {nodes} }}")
    session, polls = quantir.InferenceSession(model, kernels="numpy"), count(1)

    class Options:
        terminate = property(lambda _: next(polls) == 5)

    with pytest.raises(TerminatedError):
        session.run(None, {"n": 1, "x" if nested else "s": 1.0}, Options())


def test_a_stop_holds_for_one_thread_only():
    model, asked = quantir.load(loop("t = Neg(s)")), Event()
    with stopping_when(asked.is_set), ThreadPoolExecutor() as pool:
        asked.set()
        assert pool.submit(model.run, {"n": 3, "x": 1.0}).result() == {"y": -1}
