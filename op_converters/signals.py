"""Fourier transforms and mel filters. The window operators are expanded from their definitions."""

from quantir.op_converters.checks import checked, within
from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64, INT64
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
