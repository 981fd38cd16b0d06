"""One model's tracks of self-training, which share a basis and each exchange.

A prior steers the soft labels, and so every later candidate and the class shares. Turning its weight down
cannot undo that. So the first track never sees it, and a model that has one gets a second track.
"""

import math
from dataclasses import replace

import numpy as np

from fewfed.common.protocol.auto import ClassSums, MomentSums, SumClasses
from fewfed.strategies.auto import fit, guard
from fewfed.strategies.auto.basis import fit_basis, nearness
from fewfed.strategies.auto.fit import Fit
from fewfed.strategies.auto.names import Member


def begun(blind: Fit, total: MomentSums, classes: int, member: Member) -> list[Fit]:
    """An exchange that brings too few examples is asked again, while exchanges remain."""
    blind = replace(blind, exchanges=blind.exchanges + 1)
    if total.count < 2:
        return [blind]
    named = bool(member.names.size)
    centre, projection, unit = fit_basis(total, classes, prompted=member.prompted, named=named)
    blind = replace(blind, centre=centre, projection=projection, unit=unit)
    if member.prompted:
        # Centring removes the label words' bias, but also a common class's lead; only gold can restore that.
        return [blind, replace(blind, prior_centre=bool(total.labelled) * total.z / total.count)]
    if named:
        names = np.ascontiguousarray(nearness(member.names, total, projection, unit=unit))
        return [blind, replace(blind, prior_centre=np.zeros(classes), names=names)]
    return [blind]


def request(fits: list[Fit], classes: int) -> SumClasses:
    last = fits[-1]
    return SumClasses.of(
        [fit.track(each, classes) for each in fits],
        centre=last.centre,
        projection=last.projection,
        unit=last.unit,
        prompted=last.prompted,
        names=last.names,
        scales=guard.SCALES.tolist(),
    )


def refitted(fits: list[Fit], asked: SumClasses, total: ClassSums) -> list[Fit]:
    if not total.count:
        return [replace(each, exchanges=each.exchanges + 1) for each in fits]
    total = total.but(soft=_whole_rows(total.soft, asked), gold=_whole_rows(total.gold, asked))
    first, after = 0, []
    for each, soft, grid in zip(fits, total.soft, asked.grids, strict=True):
        own = slice(first, first := first + math.prod(grid))
        sums = total.but(soft=soft, scored=0)
        if total.scored and grid[0]:
            log_likelihood, hits = total.log_likelihood[own].reshape(grid), total.hits[own].reshape(grid)
            sums = sums.but(scored=total.scored, log_likelihood=log_likelihood, hits=hits)
        after.append(fit.refitted(each, sums))
    return after


def _whole_rows(sums: np.ndarray, asked: SumClasses) -> np.ndarray:
    """Without a prompt, z is linear in f, so devices need not send its sums."""
    if asked.prompted or not sums.size:
        return sums
    f = sums[..., :-1]
    z = f @ asked.names if asked.names.size else np.zeros((*f.shape[:-1], f.shape[-2]))
    return np.concatenate([f, z, sums[..., -1:]], axis=-1)
