"""One track of self-training, as pure functions of a `Fit`.

The first exchange fixes a basis. Each later one brings fresh class sums under a teacher's soft labels, and
held-out scores for the candidate discriminants so far; the server then fits new candidates. Shapes are as in
`common.protocol.auto`.
"""

from dataclasses import dataclass, replace

import numpy as np

from fewfed.common.protocol.auto import GROUPS, SPLITS, ClassSums, Track
from fewfed.common.stats.measures import Estimate
from fewfed.strategies.auto import discriminant, guard
from fewfed.strategies.core.state import array, number

MAX_EXCHANGES = 7
PASSES = 5  # Exchanges of class sums. With the basis, that leaves one exchange spare.
_GOLD_ONLY = len(discriminant.GOLD_SHRINKAGES)
_UNTAUGHT = _GOLD_ONLY + 1  # Candidates are ordered: gold only, seeded, then each step of self-training.
_PER_STEP = len(discriminant.TAUGHT_SHRINKAGES)
# The guard's share in the teacher. Alone it is timid early on, when no candidate is good yet.
_GUARD_IN_TEACHER = 0.5
NEVER = -1e4  # The logit of a class about which nothing is known.


@dataclass(frozen=True)
class Fit:
    """All that the exchanges so far have taught. An array is empty until it is known."""

    exchanges: int = number()
    passes: int = number()  # of those, that brought class sums
    centre: np.ndarray = array()
    projection: np.ndarray = array()
    unit: bool = number(False)
    prior_centre: np.ndarray = array("prompt_centre")  # only with a prior
    names: np.ndarray = array()  # [k, C], if they are that prior
    gold: np.ndarray = array()  # by split, like the next
    gold_scatter: np.ndarray = array()
    gold_grew: bool = number(False)
    candidates: np.ndarray = array()
    prior_offset: np.ndarray = array("prompt_offset")
    log_shares: np.ndarray = array()
    shares: np.ndarray = array()  # of the classes, among the examples of the last exchange
    scored: float = number()
    log_likelihood: np.ndarray = array()
    hits: np.ndarray = array()

    @property
    def informed(self) -> bool:
        return bool(self.prior_centre.size)

    @property
    def prompted(self) -> bool:
        return self.informed and not self.names.size

    @property
    def gold_count(self) -> float:
        return float(self.gold[-1, :, -1].sum()) if self.gold.size else 0.0


def track(fit: Fit, classes: int) -> Track:
    """What to ask every device next, once there is a basis."""
    teacher, zeros = np.zeros((SPLITS, fit.projection.shape[1] + 1, classes)), np.zeros((SPLITS, classes))
    weights = guard.PRIOR_WEIGHTS[: None if fit.informed else 1].tolist()
    if not fit.candidates.size:
        teacher[:, -1] -= fit.prior_centre if fit.informed else 0
        return Track(teacher, fit.informed, np.empty((0, *teacher[:GROUPS].shape)), weights, zeros, zeros)
    default, guarded = _default_mix(fit), _guarded_mix(fit)
    scales = default.scales + _GUARD_IN_TEACHER * (guarded.scales - default.scales)
    weight = default.prior_weight + _GUARD_IN_TEACHER * (guarded.prior_weight - default.prior_weight)
    teacher = _combine(fit, guard.Mix(scales, weight))
    return Track(teacher, weight, fit.candidates[:, :GROUPS], weights, fit.prior_offset, fit.log_shares)


def finished(fit: Fit) -> bool:
    """Whether there is nothing more to ask."""
    # Gold labels that came only in the last pass have yet to teach, so they earn the spare exchange.
    settled = fit.passes >= PASSES and not fit.gold_grew
    return bool(settled or fit.exchanges >= MAX_EXCHANGES)


def taught(fit: Fit) -> tuple[np.ndarray, float]:
    """The best so far, given a prior or a gold label: a map from ``[f, 1]``, and the prompt's weight."""
    if fit.candidates.size:
        mix = _guarded_mix(fit)
        linear, weight = _combine(fit, mix), mix.prior_weight
    else:
        linear, weight = np.zeros((SPLITS, len(fit.projection.T) + 1, len(fit.prior_centre))), 1.0
    if fit.names.size:
        linear[:, :-1] += weight * fit.names
    return linear, weight * fit.prompted


def gold_only(fit: Fit) -> np.ndarray:
    """The map from ``[f, 1]`` that uses neither a prior nor self-training, even for the class shares."""
    scores = fit.log_likelihood if fit.scored else np.zeros((_GOLD_ONLY, len(guard.SCALES), 1))
    mix = guard.mean_mix(guard.posterior(scores[:_GOLD_ONLY, :, :1], _GOLD_ONLY))
    linear = np.tensordot(mix.scales, fit.candidates[:_GOLD_ONLY], axes=1)
    counts = fit.gold[..., -1]
    linear[:, -1] += np.where(counts > 0, discriminant.log_shares(counts), NEVER)
    return linear


def estimate(fit: Fit) -> Estimate | None:
    """The estimated accuracy of `taught`; None until held-out gold labels have been scored."""
    if not fit.scored:
        return None
    belief = guard.posterior(fit.log_likelihood, _UNTAUGHT)
    return guard.estimate_accuracy(belief, fit.hits, round(fit.scored))


def refitted(fit: Fit, total: ClassSums) -> Fit:
    """On this track's part of one exchange's totals. Nothing is added across exchanges, or counted twice."""
    if not total.count:
        return replace(fit, exchanges=fit.exchanges + 1)
    informed, soft, known = fit.informed, total.soft, fit.gold_count
    # Gold labels are too scarce to lose when their device misses an exchange, so the fullest sums are kept.
    if total.gold.any() and total.gold[..., -1].sum() >= known:
        gold, gold_scatter = map(discriminant.by_split, (total.gold, total.gold_scatter))
        fit = replace(fit, gold=gold, gold_scatter=gold_scatter)
    if total.scored and 2 * total.scored >= fit.gold_count:
        fit = replace(fit, scored=total.scored, log_likelihood=total.log_likelihood, hits=total.hits)
    fit = replace(fit, exchanges=fit.exchanges + 1, passes=fit.passes + 1, gold_grew=fit.gold_count > known)
    if not (informed or fit.gold_count):
        return fit

    had_teacher = informed or fit.candidates.size
    gold = fit.gold if fit.gold_count else np.zeros_like(soft)
    gold_scatter = fit.gold_scatter if fit.gold_count else np.zeros((SPLITS, len(total.scatter)))
    variance = discriminant.mean_variance(total.scatter, total.count)
    untaught = discriminant.gold_discriminants(gold, gold_scatter, variance, soft if informed else None)
    steps = (fit.candidates if fit.candidates.size else untaught)[_UNTAUGHT:]
    if had_teacher:
        # No scores will follow the last pass, so its fit takes the place, and the scores, of the one before.
        kept = steps[:-_PER_STEP] if finished(fit) else steps
        steps = np.concatenate([kept, discriminant.taught_discriminants(soft, total.scatter, gold)])
        fit = replace(fit, shares=soft[-1, :, -1] / soft[-1, :, -1].sum())
    # Laid out as a checkpoint gives them back, since that decides how sums over them are rounded.
    fit = replace(fit, candidates=np.ascontiguousarray(np.concatenate([untaught, steps])))
    if not fit.gold_count:
        # Without labels, a label word's bias cannot be told from a common class: leave both in the prompt.
        return replace(fit, prior_offset=np.zeros(soft.shape[:2]), log_shares=np.zeros(soft.shape[:2]))
    counts = discriminant.tempered_counts(soft, gold) if had_teacher else gold[..., -1]
    log_shares = np.where(informed | (gold[..., -1] > 0), discriminant.log_shares(counts), NEVER)
    return replace(fit, prior_offset=discriminant.prior_offset(soft, gold), log_shares=log_shares)


def _default_mix(fit: Fit) -> guard.Mix:
    """What to trust without scores: the newest discriminants and the prior, in equal parts."""
    scales = np.zeros(len(fit.candidates))
    if fit.prompted and not fit.gold_count:
        # Nothing can check self-training, so it may only nudge the prompt. Names say less, and need it more.
        scales[-_PER_STEP:] = guard.UNCHECKED_SCALE / _PER_STEP
        return guard.Mix(scales, 1.0)
    # Where there is a prior, the first taught discriminants only echo it.
    echoes = _PER_STEP if fit.informed else 0
    if len(scales) <= _UNTAUGHT + echoes:
        scales[_GOLD_ONLY] = guard.DEFAULT_SCALE
    else:
        scales[-_PER_STEP:] = guard.DEFAULT_SCALE / _PER_STEP
    return guard.Mix(scales, guard.DEFAULT_PRIOR_WEIGHT if fit.informed else 0.0)


def _guarded_mix(fit: Fit) -> guard.Mix:
    if not fit.scored:
        return _default_mix(fit)
    mix = guard.mean_mix(guard.posterior(fit.log_likelihood, _UNTAUGHT))
    unscored = len(fit.candidates) - len(mix.scales)
    return guard.Mix(np.pad(mix.scales, (0, unscored)), mix.prior_weight)


def _combine(fit: Fit, mix: guard.Mix) -> np.ndarray:
    """The map [S, k + 1, C] from ``[f, 1]`` to a mix's logits, all but the term in z."""
    linear = np.tensordot(mix.scales, fit.candidates, axes=1)
    linear[:, -1] += fit.log_shares - mix.prior_weight * fit.prior_offset
    return linear
