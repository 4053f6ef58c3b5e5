import numpy as np
import onnx
import onnxruntime
import pytest

import quantir
from tests.support import digits
from tests.support.models import assert_close, assert_identical
from tests.support.standard import parse


@pytest.fixture(scope="module")
def sessions():
    model = onnx.load(digits.FLOAT_MODEL)
    model.model_version, model.doc_string, model.domain = 7, "reads digits", "org.example"
    onnx.helper.set_model_props(model, {"classes": "10"})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    keywords = {"providers": ["CPUExecutionProvider"], "read_config_from_model": 0}
    with pytest.warns(UserWarning, match="SessionOptions with add_initializer"):
        return [
            runtime.InferenceSession(model.SerializeToString(), sess_options=options, **keywords)
            for runtime in (quantir, onnxruntime)
        ]


def test_it_describes_a_model_as_onnxruntime_does(sessions):
    def description(session):
        meta = session.get_modelmeta()
        fields = "producer_name graph_name domain description graph_description version"
        return (
            [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())],
            [getattr(meta, field) for field in (*fields.split(), "custom_metadata_map")],
            session.get_providers(),
        )

    assert description(sessions[0]) == description(sessions[1])


@pytest.mark.parametrize("names", [None, [], ["logits"]])
def test_it_runs_as_onnxruntime_does(sessions, names):
    ours, theirs = (session.run(names, input_feed=digits.samples()) for session in sessions)
    assert_close(ours, theirs, atol=1e-4)  # logits reach 30, and are summed in another order


def test_any_tensor_can_be_asked_for_in_any_order(sessions):
    inputs = digits.samples()
    results = sessions[0].run(["logits", "pixels", "logits"], inputs)
    assert_identical(results[1:], [inputs["pixels"], results[0]])
    with pytest.raises(quantir.InputError, match="no tensor 'logit'"):
        sessions[0].run(["logit"], inputs)


def test_run_options_could_hide_an_adapter(sessions):
    with pytest.warns(UserWarning, match="RunOptions with add_active_adapter"):
        sessions[0].run(None, digits.samples(), onnxruntime.RunOptions())


def test_an_output_that_is_listed_twice_keeps_its_places():
    model = parse("g (float x) => (float a, float a, float b) { a = Neg(x) b = Abs(x) }")
    session, x = quantir.InferenceSession(model), np.array(2, np.float32)
    assert [output.name for output in session.get_outputs()] == ["a", "a", "b"]
    assert session.run(None, {"x": x}) == [-2, -2, 2]
    outputs = quantir.backend.run_model(model, [x])
    assert (*outputs, outputs["b"]) == (-2, -2, 2, 2)
