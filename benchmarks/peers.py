"""Time quantir beside the fastest of ONNX Runtime, OpenVINO and LiteRT, each as it comes.

    python -m benchmarks.peers MODEL.onnx:INPUTS.npz ... [--against MODEL.onnx | --lowered]

OpenVINO gets our QDQ export of a file that it refuses, and LiteRT our .tflite. A peer is left out
if it cannot run the model, or if its first output is over half of ours away. One that saturates
still counts. It needs openvino besides the `dev` extra.
"""

import argparse
import statistics
import sys
import warnings
from pathlib import Path

import numpy as np

import quantir
from benchmarks.speed import loader, median_times, print_header, print_row

sys.modules["openvino_telemetry"] = None  # or OpenVINO would report its use


def shapes_of(inputs):
    return {name: x.shape for name, x in inputs.items()}


def by_onnxruntime(path, inputs, threads):
    run = loader("default ORT", threads)(path)
    return lambda: next(iter(run(inputs).values()))


def by_openvino(path, inputs, threads):
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    try:
        model = core.read_model(path)
        model.reshape({name: list(shape) for name, shape in shapes_of(inputs).items()})
        compiled = core.compile_model(model, "CPU", options)
    except RuntimeError:
        exported = quantir.export(path, shapes=shapes_of(inputs)).SerializeToString()
        compiled = core.compile_model(core.read_model(exported), "CPU", options)
    request = compiled.create_infer_request()
    return lambda: request.infer(inputs)[0]


def by_litert(path, inputs, threads):
    from ai_edge_litert.interpreter import Interpreter

    file = quantir.export_tflite(path, shapes=shapes_of(inputs))
    if len(file) > 1.5 * Path(path).stat().st_size:
        raise ValueError("its weights would be floats")
    run = Interpreter(model_content=file, num_threads=threads).get_signature_runner()
    name = quantir.load(path).outputs[0].name
    return lambda: run(**inputs)[name]


PEERS = {"ONNX Runtime": by_onnxruntime, "OpenVINO": by_openvino, "LiteRT": by_litert}


def by_quantir(source, inputs, threads):
    model = quantir.load(source, threads=threads)
    return lambda: next(iter(model.run(inputs).values()))


def peers_of(path, inputs, threads, ours):
    for name, make in PEERS.items():
        try:
            run = make(path, inputs, threads)
            distance = np.linalg.norm(run() - ours) / np.linalg.norm(ours)
        except Exception as error:  # each has errors of its own
            print(f"{name} cannot run {path}: {str(error)[:80]!r}", file=sys.stderr)
        else:
            if distance <= 0.5:
                yield name, run


def report_peers(cases, threads, rounds):
    print_header("Model", "quantir", *PEERS, "Over the fastest")
    ratios = []
    for path, inputs in cases:
        run = by_quantir(path, inputs, threads)
        peers = dict(peers_of(path, inputs, threads, run().astype(float)))
        ours, *others = median_times([run, *peers.values()], rounds)
        times = dict(zip(peers, others, strict=True))
        ratios.append(ours / min(others))
        cells = (f"{times[name]:.3g}" if name in times else "" for name in PEERS)
        print_row(f"`{Path(path).parent.name}`", f"{ours:.3g}", *cells, f"{ratios[-1]:.2f}")
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        print_row(title, *[""] * (1 + len(PEERS)), f"{summary(ratios):.2f}")


def report_forms(cases, against, threads, rounds):
    """Two forms of one network, both in quantir."""
    print_header("Model", "ms", "Ordinary form, ms", "Ratio")
    for path, inputs in cases:
        forms = (
            (path, against) if against else (quantir.lower(path, shapes=shapes_of(inputs)), path)
        )
        ours, other = median_times([by_quantir(each, inputs, threads) for each in forms], rounds)
        print_row(
            f"`{Path(path).parent.name}`", f"{ours:.3g}", f"{other:.3g}", f"{ours / other:.2f}"
        )


def main():
    warnings.simplefilter("ignore")  # of layers that a .tflite file has in floats
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", metavar="MODEL.onnx:INPUTS.npz")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--against", metavar="MODEL.onnx", help="time another form instead of peers")
    forms.add_argument("--lowered", action="store_true", help="time the lowered form likewise")
    given = parser.parse_args()
    pairs = (case.rsplit(":", 1) for case in given.cases)
    cases = ((path, dict(np.load(inputs))) for path, inputs in pairs)
    if given.against or given.lowered:
        report_forms(cases, given.against, given.threads, given.rounds)
    else:
        report_peers(cases, given.threads, given.rounds)


if __name__ == "__main__":
    main()
