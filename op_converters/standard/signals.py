"""Fourier transforms, windows and mel filters."""

import math

from quantir.op_converters.registry import Floats, converter
from quantir.op_converters.shared.checks import checked, within
from quantir.op_converters.shared.precision import rounded_once
from quantir.runtime import primitives as p
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank


def _count(b: Builder, value: Value) -> Value:
    return b.cast(b.scalar(value, value.label), INT64)


@converter("DFT", versions=(20,))
def dft(
    b: Builder, x: Value, length: Value | None = None, axis: Value | None = None, /, *,
    inverse: int = 0, onesided: int = 0,
) -> Value:  # fmt: skip
    along = _count(b, axis or b.constant(-2))
    if length is None:
        length = b.gather(b.shape(x), along, 0)
        if inverse and onesided:
            length = b.mul(b.sub(length, 1), 2)
    return b.emit(
        p.DFT, x, _count(b, length), along, inverse=bool(inverse), onesided=bool(onesided)
    )


@converter("DFT", versions=(17,))
def dft_by_attribute(
    b: Builder, x: Value, length: Value | None = None, /, *, axis: int = 1, inverse: int = 0,
    onesided: int = 0,
) -> Value:  # fmt: skip
    return dft(b, x, length, b.constant(axis), inverse=inverse, onesided=onesided)


@converter("STFT", versions=(17,))
@rounded_once
def stft(
    b: Builder, signal: Value, frame_step: Value, window: Value | None = None,
    frame_length: Value | None = None, /, *, onesided: int = 1,
) -> Value:  # fmt: skip
    if signal.shape is not None and signal.rank == 2:  # as PyTorch exports a real signal
        signal = b.unsqueeze(signal, [2])
    check_rank(signal, 3, "the signal")
    total = b.dim(signal, 1)
    length = b.dim(window, 0) if window else total
    if frame_length is not None:
        given = _count(b, frame_length)
        agrees = b.equal(given, length if window else given)
        length = checked(b, given, agrees, "frame_length differs from the window's length")
    step = _count(b, frame_step)
    step = checked(b, step, b.less(0, step), "frame_step must be positive")
    room = checked(b, b.sub(total, length), within(b, length, 1, total), "no frame fits the signal")
    starts = b.mul(b.arange(b.add(b.div(room, step), 1)), step)
    frames = b.gather(signal, b.add(b.unsqueeze(starts, [1]), b.arange(length)), 1)
    if window is not None:
        check_rank(window, 1, "the window")
        frames = b.mul(frames, b.unsqueeze(window, [1]))
    return b.emit(
        p.DFT, frames, length, b.constant(2, INT64), inverse=False, onesided=bool(onesided)
    )


def _cosine_window(b: Builder, size: Value, weights: Floats, periodic: int, to: int) -> Value:
    """The sum of `weights[k] * cos(k * angle)`, with the angle going once round the circle."""
    dtype, count = dtypes.from_onnx(to), _count(b, size)
    period = b.cast(count if periodic else b.sub(count, 1), FLOAT64)
    angles = b.mul(b.cast(b.arange(count), FLOAT64), b.div(math.tau, period))
    total = b.constant(weights[0], FLOAT64)
    for k, weight in enumerate(weights[1:], 1):
        total = b.add(total, b.mul(b.emit(p.COS, b.mul(angles, k)), weight))
    if dtypes.is_integer(dtype):  # so that a peak of 1 - 1e-16 is not truncated to 0
        total = b.cast(total, FLOAT32)
    return b.cast(total, dtype)


def _register_window(op_type: str, *weights: float) -> None:
    @converter(op_type, versions=(17,))
    def convert(
        b: Builder, size: Value, /, *, output_datatype: int = 1, periodic: int = 1
    ) -> Value:
        return _cosine_window(b, size, weights, periodic, output_datatype)


_register_window("BlackmanWindow", 0.42, -0.5, 0.08)
_register_window("HammingWindow", 25 / 46, -21 / 46)
_register_window("HannWindow", 0.5, -0.5)


@converter("HammingWindow", versions=(29,))
def hamming_window(
    b: Builder, size: Value, /, *, alpha: float = 0.5400000214576721,
    beta: float = 0.46000000834465027, output_datatype: int = 1, periodic: int = 1,
) -> Value:  # fmt: skip
    return _cosine_window(b, size, (alpha, -beta), periodic, output_datatype)


@converter("MelWeightMatrix", versions=(17,))
def mel_weight_matrix(
    b: Builder, bands: Value, dft_length: Value, sample_rate: Value, lowest: Value, highest: Value,
    /, *, output_datatype: int = 1,
) -> Value:  # fmt: skip
    def real(value: Value) -> Value:
        return b.cast(b.scalar(value, value.label), FLOAT64)

    # The factor of the mel scale cancels out, which leaves log(1 + f / 700).
    low, high = (b.emit(p.LOG1P, b.div(real(hertz), 700)) for hertz in (lowest, highest))
    points = b.add(_count(b, bands), 2)
    mels = b.add(
        b.mul(b.cast(b.arange(points), FLOAT64), b.div(b.sub(high, low), real(points))), low
    )
    hertz = b.mul(b.emit(p.EXPM1, mels), 700)
    edges = b.emit(p.FLOOR, b.div(b.mul(hertz, b.add(real(dft_length), 1)), real(sample_rate)))
    count = b.add(b.div(_count(b, dft_length), 2), 1)
    edges = checked(b, edges, within(b, edges, 0, real(count)), "a band lies outside the spectrum")
    left, center, right = b.slice(edges, 0, 0, -2), b.slice(edges, 0, 1, -1), b.slice(edges, 0, 2)
    bins = b.unsqueeze(b.cast(b.arange(count), FLOAT64), [1])
    width = b.where(b.less(bins, center), b.sub(center, left), b.sub(right, center))
    distance = b.div(b.emit(p.ABS, b.sub(bins, center)), b.clamp(width, 1))
    return b.cast(b.clamp(b.sub(1, distance), 0), dtypes.from_onnx(output_datatype))
