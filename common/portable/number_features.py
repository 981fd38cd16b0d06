"""The features of the models `kernel` and `summary`, in numpy alone.

A row gives *measures*: its own values, or for `summary` statistics of each series. These are compressed,
standardised, and joined by random cosines (Rahimi and Recht 2007), on which a linear head can draw curves.
Saved models depend on every detail here, so other features need another model's name.
"""

from collections.abc import Mapping

import numpy as np

from .values import Channels, scaled

MODELS = ("kernel", "summary")
_MOST_MEASURES = 1024  # that reach the head, whose sums grow with the square
_MOST_PAIRS = 128
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_BANDS, _STRETCHES = 11, 8
_USUAL_LOG_SPREAD = 1.2  # just above that of a normal variable's magnitude
_DECIMALS = 6  # of a statistic with no unit, so that rounding errors are not standardised into signal


def measures(name: str, channels: Channels, values: np.ndarray) -> np.ndarray:
    """[measures, rows] from [rows, channels, length], with NaN for what is missing. Words come last."""
    words = channels.word_counts > 0
    numbers = values[:, ~words].astype(float)
    own = _summary(numbers) if name == "summary" else numbers.reshape(len(values), -1)
    return np.hstack([own, values[:, words, 0]]).T


def log_magnitudes(measured: np.ndarray) -> np.ndarray:
    """What a model's `input_logs` are the mean and spread of."""
    return np.log(np.where(measured != 0, abs(measured), np.nan))


def compressed(measured: np.ndarray, model: Mapping[str, np.ndarray]) -> np.ndarray:
    """What its `input_scale` describes: linear up to a measure's usual size, and logarithmic beyond.

    The bend comes earlier for a measure that spans orders of magnitude. The unit makes no difference.
    """
    mean, spread = model["input_logs"].astype(float)[..., None]
    return np.arcsinh(measured / np.exp(mean - 2 * np.maximum(spread - _USUAL_LOG_SPREAD, 0)))


def features(measured: np.ndarray, model: Mapping[str, np.ndarray]) -> np.ndarray:
    """[rows, width]. A missing measure counts as the mean, and a wild one is reined in."""
    scale = model["input_scale"]
    standard = 2 * np.arcsinh(scaled(compressed(measured, model), scale).T / 2)
    if len(measured) > _MOST_MEASURES:  # neighbours are added up
        return np.add.reduceat(standard, np.arange(_MOST_MEASURES) * len(measured) // _MOST_MEASURES, axis=1)
    # Columns that never varied must not stretch the others' waves.
    directions = model["wave_directions"].astype(float) * (scale[1] > 0)[:, None]
    directions /= np.linalg.norm(directions, axis=0).clip(1e-12)
    frequencies, phases = model["waves"]
    return np.hstack([standard, np.cos(standard @ directions * frequencies + phases)])


@np.errstate(divide="ignore", invalid="ignore")  # a flat or empty series has no shape, which is NaN
def _summary(series: np.ndarray) -> np.ndarray:
    """[rows, statistics] from [rows, channels, length]: each statistic of every channel, then of pairs."""
    mean, spread, unit = _standardised(series)
    _, step_spread, steps = _standardised(np.diff(series))
    levels = [mean, *_quantiles(series), *map(_mean, np.array_split(series, _STRETCHES, axis=-1))]
    shapes = [_mean(unit * unit * unit), _mean((unit * unit) ** 2), _mean(steps * steps * steps)]
    count = series.shape[1]
    # Neighbouring columns first, since they tend to be the axes of one sensor.
    for gap in range(1, count):
        room = _MOST_PAIRS - sum(range(count - gap + 1, count))
        if room > 0:
            shapes.append(_mean(unit[:, :-gap] * unit[:, gap:])[:, :room])
    return np.hstack([*levels, spread, step_spread, np.hstack([*_spectrum(unit), *shapes]).round(_DECIMALS)])


def _mean(series: np.ndarray) -> np.ndarray:
    known = ~np.isnan(series)
    return np.where(known, series, 0).sum(axis=-1) / known.sum(axis=-1)


def _standardised(series: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mean = _mean(series)
    centred = series - mean[..., None]
    spread = np.sqrt(_mean(centred**2))
    return mean, spread, centred / spread[..., None]


def _quantiles(series: np.ndarray) -> np.ndarray:
    """Sorting puts what is missing last."""
    last = np.maximum((~np.isnan(series)).sum(axis=-1, keepdims=True) - 1, 0)
    places = np.rint(last * _QUANTILES).astype(int)
    return np.moveaxis(np.take_along_axis(np.sort(series), places, axis=-1), -1, 0)


def _spectrum(unit: np.ndarray) -> list[np.ndarray]:
    """The root of the power's share in bands that widen; centres, ever nearer its peak; and its entropy."""
    filled, times = unit.copy(), np.arange(unit.shape[-1])
    known = ~np.isnan(unit)
    for at in zip(*np.nonzero(known.any(axis=-1) & ~known.all(axis=-1)), strict=True):
        filled[at] = np.interp(times, times[known[at]], unit[at][known[at]], left=0, right=0)
    power = abs(np.fft.rfft(filled * np.hanning(len(times) + 2)[1:-1]))[..., 1:] ** 2
    power /= power.sum(axis=-1, keepdims=True)
    lines = np.arange(1, power.shape[-1] + 1)
    starts = np.unique(np.rint(np.geomspace(1, len(lines), _BANDS + 1)[:-1]).astype(int)) - 1
    bands = np.moveaxis(np.sqrt(np.add.reduceat(power, starts, axis=-1)), -1, 0)
    centres = [(power**n * np.log(lines)).sum(axis=-1) / (power**n).sum(axis=-1) for n in (1, 2, 4)]
    return [*bands, *centres, -(power * np.log(power + 1e-12)).sum(axis=-1)]
