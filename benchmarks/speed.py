"""Time quantir beside ONNX Runtime on the models that make_models.py builds.

    python -m benchmarks.speed [--folder FOLDER] [--threads N] [--rounds N] [NAME ...]

All contestants run in this process, in alternating rounds with a pause between them, so that idle
threads have stopped spinning. Times are medians. Loading is measured in fresh processes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

WORKLOADS = [
    ("resnet50_qoperator", "batch1"),
    ("resnet50_qdq", "batch1"),
    ("mobilenetv2_qoperator", "batch1"),
    ("minilm_dynamic", "tokens128"),
    ("minilm_fused", "tokens128"),
    ("minilm_int4_blockwise", "tokens128"),
    ("minilm_dynamic", "tokens16"),
    ("smollm2_int4", "after64"),
    ("smollm2_int4", "after2000"),
    ("smollm2_int4", "prefill64"),
    ("kokoro_dynamic", "phonemes12"),
    ("minilm_fp16", "tokens128"),
    ("minilm_q4f16", "tokens128"),
    ("minilm_bnb4", "tokens128"),
    ("minilm_hqq", "tokens16"),
    ("genai_smollm2_int8", "after64"),
    ("genai_smollm2_int4_fp16", "after64"),
    ("genai_qwen3", "after64"),
    ("piper_tashkeel", "letters20"),
    ("distilbert_dynamic", "tokens128"),
    ("whisper_encoder_dynamic", "seconds30"),
    ("piper_dynamic", "phonemes60"),
    ("looped_lstm", "frames300"),
    ("suppression", "boxes8400"),
]
CONTESTANTS = ("quantir", "default ORT", "exact ORT", "numpy only")
BATCHED = ("resnet50_qoperator", "mobilenetv2_qoperator", "minilm_dynamic")
PAUSE_SECONDS = 0.25
ROUND_SECONDS = 0.3
LOADS = 3
WARM_UP = 3
REPLY = 48  # tokens
GENERATED = 64  # tokens, after which a decoder starts again

# No saturating 8-bit products, and no rounding of activations that the model keeps in floats.
EXACT = {"session.x64quantprecision": "1", "session.qdq_matmulnbits_accuracy_level": "1"}


def loader(contestant, threads):
    """A function that loads a file and returns a function that runs it."""
    if contestant in ("quantir", "numpy only"):
        from quantir import load as load_model  # a plain import would put its work off

        kernels = "native" if contestant == "quantir" else "numpy"
        return lambda path: load_model(path, kernels=kernels, threads=threads).run
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for key, value in EXACT.items() if contestant == "exact ORT" else ():
        options.add_session_config_entry(key, value)

    def load(path):
        session = onnxruntime.InferenceSession(path, options)
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    return load


def calls_of(run, first):
    """Each `next` is one run. A decoder with a past gets its own cache back, one token longer."""
    pasts = {key: key.replace("past_key_values", "present") for key in first if "past" in key}
    while not pasts or first["input_ids"].size > 1:
        yield run(first)
    while True:
        inputs = dict(first)
        for _ in range(GENERATED):
            outputs = run(inputs)
            inputs |= {past: outputs[present] for past, present in pasts.items()}
            inputs["attention_mask"] = np.ones((1, inputs["attention_mask"].size + 1), np.int64)
            yield outputs


def median_times(calls, rounds):
    """Milliseconds per call: the median over the rounds of each round's median."""
    medians = [[] for _ in calls]
    for call in calls:
        start = time.perf_counter()
        for _ in range(WARM_UP):
            if time.perf_counter() - start < 1:
                call()
    for _ in range(rounds):
        for call, results in zip(calls, medians, strict=True):
            time.sleep(PAUSE_SECONDS)
            call()  # wakes the threads and warms the caches
            times = []
            while sum(times) < ROUND_SECONDS:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            results.append(statistics.median(times))
    return [1000 * statistics.median(results) for results in medians]


def footprint(contestant, path, inputs, threads):
    """Seconds from the file to the first result, and the process's peak megabytes. Linux only."""
    load, arrays = loader(contestant, threads), dict(np.load(inputs))
    start = time.perf_counter()
    run = load(path)
    run(arrays)
    seconds = time.perf_counter() - start
    for _ in range(2):
        run(arrays)
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return seconds, int(peak) / 1024


def footprint_in_new_process(*arguments):
    code = f"from benchmarks.speed import *; print(json.dumps(footprint(*{arguments!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row("---", *["--:"] * (len(titles) - 1))


def report_speed(folder, workloads, threads, rounds, contestants):
    print_header("Workload", *(f"{name}, ms" for name in contestants), "quantir / default ORT")
    ratios = []
    for name, workload in workloads:
        inputs = dict(np.load(folder / name / f"{workload}.npz"))
        runs = [loader(each, threads)(folder / name / "model.onnx") for each in contestants]
        times = median_times([calls_of(run, inputs).__next__ for run in runs], rounds)
        ratios.append(times[0] / times[1])
        cells = (np.format_float_positional(ms, 3, fractional=False, trim="-") for ms in times)
        print_row(f"`{name}` {workload}", *cells, f"{ratios[-1]:.2f}")
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        print_row(title, *[""] * len(contestants), f"{summary(ratios):.2f}")


def report_loading(folder, workloads, threads):
    print_header("Model", "First result, s", "ORT", "Ratio", "Peak, MB", "ORT", "Ratio")
    for name, workload in dict(workloads).items():
        files = str(folder / name / "model.onnx"), str(folder / name / f"{workload}.npz")
        samples = [
            [footprint_in_new_process(each, *files, threads) for each in CONTESTANTS[:2]]
            for _ in range(LOADS)
        ]
        seconds, peaks = np.median(samples, 0).T
        print_row(
            f"`{name}`",
            *(f"{figure:.2f}" for figure in (*seconds, seconds[0] / seconds[1])),
            *(f"{figure:.0f}" for figure in peaks),
            f"{peaks[0] / peaks[1]:.2f}",
        )


def reply_seconds(contestant, path, prompt, threads):
    """Of the tokens that follow a prompt, in a new session."""
    run, inputs = loader(contestant, threads)(path), dict(prompt)
    pasts = {key: key.replace("past_key_values", "present") for key in prompt if "past" in key}
    outputs = run(inputs)
    start = time.perf_counter()
    for _ in range(REPLY):
        inputs |= {past: outputs[present] for past, present in pasts.items()}
        inputs["input_ids"] = outputs["logits"][:, -1:].argmax(-1)
        inputs["attention_mask"] = np.ones((1, inputs["attention_mask"].size + 1), np.int64)
        outputs = run(inputs)
    return time.perf_counter() - start


def report_replies(folder, workloads, threads, rounds):
    print_header("Model", f"{REPLY} tokens, s", "Default ORT", "Ratio")
    for name, workload in workloads:
        if workload.startswith("prefill"):
            case = folder / name / "model.onnx", np.load(folder / name / f"{workload}.npz"), threads
            samples = [
                [reply_seconds(each, *case) for each in CONTESTANTS[:2]] for _ in range(rounds)
            ]
            ours, theirs = np.median(samples, 0)
            print_row(f"`{name}`", *(f"{figure:.2f}" for figure in (ours, theirs, ours / theirs)))


def report_batches(folder, workloads, threads, rounds):
    sizes = (1, 2, 5, 10)
    print_header("Model", *(f"Batch {size}, ms per sample" for size in sizes))
    for name, workload in dict(reversed(workloads)).items():
        if name in BATCHED:
            run = loader("quantir", threads)(folder / name / "model.onnx")
            one = np.load(folder / name / f"{workload}.npz")
            batches = [{key: one[key].repeat(size, 0) for key in one} for size in sizes]
            times = median_times([lambda x=x, run=run: run(x) for x in batches], rounds)
            print_row(f"`{name}`", *(f"{ms / n:.1f}" for ms, n in zip(times, sizes, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these models")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/quantir-models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=["speed", "ratio", "loading", "replies", "batches"])
    given = parser.parse_args()
    workloads = [pair for pair in WORKLOADS if pair[0] in given.names or not given.names]
    if given.only in (None, "speed", "ratio"):
        contestants = CONTESTANTS[:2] if given.only == "ratio" else CONTESTANTS
        report_speed(given.folder, workloads, given.threads, given.rounds, contestants)
    if given.only in (None, "loading"):
        report_loading(given.folder, workloads, given.threads)
    if given.only in (None, "replies"):
        report_replies(given.folder, workloads, given.threads, given.rounds)
    if given.only in (None, "batches"):
        report_batches(given.folder, workloads, given.threads, given.rounds)


if __name__ == "__main__":
    main()
