"""Finds the ruin of some channels, which one ratio hides behind louder ones or behind offsets."""

from collections.abc import Iterator

import numpy as np

from quantir.runtime.ir.dtypes import Array

_FEW_CHANNELS = 8  # so few are separate quantities, and more are classes or features
_FEWEST = 4  # values of a channel, to judge channels together. One alone takes twice as many
_QUIET = 64**-2  # of the loudest channel's energy
_LEAST_CHANGE = 0.02**2  # the variance of a probability that is worth keeping


class ChannelErrors:
    """Of a tensor's channels along one axis."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Array = np.zeros((7, 1))

    def add(self, ours: Array, exact: Array) -> None:
        """Each has a row for each channel."""
        errors, is_share = ours - exact, (exact >= 0) & (exact <= 1)
        sums = [x.sum(1) for x in (exact, errors, exact == 0, is_share)]
        sums += [np.einsum("ij,ij->i", x, x) for x in (exact, errors, ours)]
        self._count, self._sums = self._count + exact.shape[1], self._sums + sums

    def merge(self, other: "ChannelErrors") -> None:
        self._count, self._sums = self._count + other._count, self._sums + other._sums

    def quiet_parts(self) -> Iterator[tuple[float, float]]:
        """The signal and the noise of channels that are another quantity than the loud ones."""
        if self._count < _FEWEST:
            return
        _, _, zeros, shares, signal, noise, _ = self._sums / self._count
        is_probability, is_dense = shares == 1, zeros < 1 / 2  # a feature may hardly ever fire
        quiet = (signal > 0) & (signal < _QUIET * signal.max())
        notable = 1 if len(signal) <= 2 * _FEW_CHANNELS else len(signal) / 4  # some may be idle
        # Most probabilities may rightly round to zero, so they count only all together.
        groups = [is_dense & ~is_probability & quiet]
        if not is_probability.all():
            groups.append(is_probability & (is_dense | is_dense[~is_probability].all()))
        for group in groups:
            if (group & quiet).sum() >= notable:
                yield signal[group].sum(), noise[group].sum()

    def doubts(self) -> Iterator[tuple[float, float]]:
        """The signal and the noise of whatever may be ruined."""
        if self._count < _FEWEST:
            return
        mean, bias, zeros, shares, signal, noise, ours = self._sums / self._count
        is_probability, is_dense = shares == 1, zeros < 1 / 2
        spread, scatter, kept = signal - mean**2, noise - bias**2, ours - (mean + bias) ** 2
        varies = is_dense & (spread > np.where(is_probability, _LEAST_CHANGE, 1e-12 * signal))
        if kept[varies].sum() < spread[varies].sum() / 4:  # it hardly depends on the input now
            yield spread[varies].sum(), scatter[varies].sum()
        if len(mean) <= _FEW_CHANNELS and self._count >= 2 * _FEWEST:
            drowned = varies & (scatter > spread / 2)
            yield from zip(spread[drowned], scatter[drowned], strict=True)
