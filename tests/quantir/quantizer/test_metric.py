"""Holding the user's own measure, or the accuracy on folders of classes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import quantir
from quantir import InputError
from quantir.cli.main import main
from quantir.session import recording
from tests.support.float_networks import PLAIN, Net, joined, summarized
from tests.support.memory import peak_memory


def classifier():
    """A loud feature into the second of three layers costs some accuracy, but is no ruin."""
    net, shift, weight = Net(32), np.zeros(32), np.eye(32)
    shift[0], weight[0] = 100, 0
    net("Add", "loud", net("Sin", "b", net("MatMul", "first", "x", net.random(32, 32) / 6)), shift)
    net("MatMul", "y", net("MatMul", "bad", "loud", weight), net.random(32, 3))
    samples = net.batches(1, 300)[0]
    return net, samples, quantir.load(net.model()).run(samples)["y"].argmax(1)


def folders(top, samples, labels, names):
    for label, name in enumerate(names):
        (top / name).mkdir(parents=True, exist_ok=True)
        for index, x in enumerate(np.array_split(samples["x"][labels == label], 2)):
            np.save(top / name / f"{label}{index}.npy", x)
    return top


@pytest.mark.parametrize("options", [PLAIN, {"scheme": "dynamic"}, {"integer_only": True}])
def test_as_few_layers_as_must_get_more_precision(options):
    net, samples, labels = classifier()

    def accuracy(model):
        return 100 * np.mean(model.run(samples)["y"].argmax(1) == labels)

    batches = net.batches(8, 32)
    loose = summarized(net.model(), batches, metric=accuracy, target_db=10, **options)[1]
    assert loose.metric[1] < 95 < loose.metric[0]
    model, summary = summarized(net.model(), batches, metric=accuracy, max_drop=3, **options)
    assert summary.metric == (100, accuracy(quantir.load(model)))
    assert summary.metric[1] >= 97
    floats = [node.name for node in summary.floats if "target" in node.reason]
    assert floats == ["bad"] * ("scheme" in options)
    assert {"first", "y", "bad"} & {*summary.widened, *floats} == {"bad"}
    assert "Metric: 100 -> " in str(summary)


def test_a_drop_that_nothing_holds_is_refused():
    net, samples, _ = classifier()
    exact = quantir.load(net.model()).run(samples)["y"]

    def closeness(model):
        return -np.abs(model.run(samples)["y"] - exact).max()

    with pytest.raises(InputError, match="max_drop of 0 is out of reach"):
        quantir.quantize(net.model(), net.batches(), metric=closeness, max_drop=0)


@pytest.mark.parametrize("names", [("cat", "dog", "eel"), ("0", "01", "2")])
def test_folders_of_classes_give_the_accuracy(names, tmp_path, capsys):
    net, samples, labels = classifier()
    onnx.save(net.model(), tmp_path / "float.onnx")
    top, out = folders(tmp_path / "classes", samples, labels, names), tmp_path / "out.onnx"
    command = [
        "quantize",
        tmp_path / "float.onnx",
        "-o",
        out,
        "--scheme",
        "dynamic",
        "--evaluate",
        top,
    ]
    for more, least, most in (([], 50, 95), (["--max-drop", "3"], 97, 100)):
        assert main([*map(str, command), *more]) == 0
        right = 100 * np.mean(quantir.load(out).run(samples)["y"].argmax(1) == labels)
        said = float(capsys.readouterr().out.split("Top-1 accuracy: 100.0% -> ")[1].split("%")[0])
        assert least <= said <= most
        assert said == pytest.approx(right, abs=3)  # dynamic scales depend on the batch


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("cat", "dog"), "the 2 folders must be as many"),
        (("1", "2", "3"), "numbers from 0 to 2"),
        (("eel", "cat", "dog"), "right for only 0.0%"),
        (("cat", "dog", ""), "outside the folders"),
    ],
)
def test_folders_that_are_not_the_classes_hold_nothing(names, cause, tmp_path):
    net, samples, labels = classifier()
    options = {"scheme": "dynamic", "evaluation": folders(tmp_path, samples, labels, names)}
    summary = summarized(net.model(), **options)[1]
    assert summary.accuracy is None
    assert cause in str(summary)
    with pytest.raises(InputError, match=cause):
        quantir.quantize(net.model(), max_drop=1, **options)


def test_without_labels_the_summary_has_the_agreement():
    net, samples, labels = classifier()
    model, summary = summarized(net.model(), net.batches(), evaluation=[samples], **PLAIN)
    same = np.mean(quantir.load(model).run(samples)["y"].argmax(1) == labels)
    assert summary.agreement == {"y": pytest.approx(same)}
    assert f"{same:.1%} of the cases" in str(summary)


def test_evaluation_holds_few_batches_at_once():
    net = Net(4096)
    net("MatMul", "y", "x", net.random(4096, 2))
    batches = net.batches(2)
    quantir.quantize(net.model(), batches)  # which imports what it needs
    with peak_memory() as peak:
        stream = (net.batches(1)[0] for _ in range(200))
        assert summarized(net.model(), batches, evaluation=stream, **PLAIN)[1].batches == 200
    assert peak() < 100 * batches[0]["x"].nbytes


def test_an_application_s_inputs_are_recorded_as_data(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MOST_RUNS", 3)
    net, other = classifier()[0], Net(5)
    other("Neg", "y", "x")
    batches, top = net.batches(), tmp_path / "new" / "recorded"
    with quantir.patch_onnxruntime(record=top):
        for _ in range(2):
            session = onnxruntime.InferenceSession(net.model().SerializeToString())
            for batch in batches:
                session.run(None, batch)
        ours = next(top.iterdir())
        onnxruntime.InferenceSession(other.model().SerializeToString()).run(
            None, other.batches()[0]
        )
    assert len(list(top.iterdir())) == 2
    saved = [dict(np.load(file)) for file in sorted(ours.iterdir())]
    np.testing.assert_array_equal(joined(saved)["x"], joined(batches[:3] * 2)["x"])
    assert quantir.quantize(net.model(), ours) == quantir.quantize(net.model(), saved)
    with pytest.raises(InputError, match="cannot record in"):
        quantir.patch_onnxruntime(record=next(ours.iterdir()))


def test_no_recording_takes_another_s_place(tmp_path):
    nets = [Net(4, seed=seed) for seed in (1, 2)]
    with quantir.patch_onnxruntime(record=tmp_path):
        for net in nets:
            net("MatMul", "y", "x", net.random(4, 40))
            session = onnxruntime.InferenceSession(net.model().SerializeToString())
            recorder = session._InferenceSession__recorder
            for _ in range(2):  # as two forked workers would, each from the same count
                recorder._runs = iter(range(9))
                session.run(None, net.batches(1)[0])
    assert [len(list(folder.iterdir())) for folder in tmp_path.iterdir()] == [2, 2]
