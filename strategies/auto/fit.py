"""The server half of the moment head, as pure functions of a `Fit`.

The first exchange fixes a basis. Each later one brings fresh class sums under a teacher's soft labels, and
held-out scores for the candidate discriminants so far; the server then fits new candidates. Shapes are as in
`common.protocol.auto`.
"""

from dataclasses import dataclass, replace

import numpy as np

from fewfed.common.protocol.auto import GROUPS, SPLITS, ClassSums, MomentSums, SumClasses
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.auto import discriminant, guard
from fewfed.strategies.auto.basis import fit_basis
from fewfed.strategies.core.state import array, number

MAX_EXCHANGES = 7
_PASSES = 5  # Exchanges of class sums. With the basis, that leaves one exchange spare.
_GOLD_ONLY = len(discriminant.GOLD_SHRINKAGES)
_UNTAUGHT = _GOLD_ONLY + 1  # Candidates are ordered: gold only, seeded, then each step of self-training.
_PER_STEP = len(discriminant.TAUGHT_SHRINKAGES)
# The guard's share in the teacher. Alone it is timid early on, when no candidate is good yet.
_GUARD_IN_TEACHER = 0.5
_NEVER = -1e4  # The logit of a class about which nothing is known.


@dataclass(frozen=True)
class Fit:
    """All that the exchanges so far have taught. An array is empty until it is known."""

    exchanges: int = number()
    passes: int = number()  # of those, that brought class sums
    centre: np.ndarray = array()
    projection: np.ndarray = array()
    unit: bool = number(False)
    prompt_centre: np.ndarray = array()  # only with a prompt
    gold: np.ndarray = array()  # by split, like the next
    gold_scatter: np.ndarray = array()
    gold_grew: bool = number(False)
    candidates: np.ndarray = array()
    prompt_offset: np.ndarray = array()
    log_shares: np.ndarray = array()
    shares: np.ndarray = array()  # of the classes, among the examples of the last exchange
    scored: float = number()
    log_likelihood: np.ndarray = array()
    hits: np.ndarray = array()

    @property
    def prompted(self) -> bool:
        return bool(self.prompt_centre.size)

    @property
    def gold_count(self) -> float:
        return float(self.gold[-1, :, -1].sum()) if self.gold.size else 0.0


def with_basis(fit: Fit, total: MomentSums, classes: int, *, prompted: bool) -> Fit:
    """An exchange that brings too few examples is asked again, while exchanges remain."""
    fit = replace(fit, exchanges=fit.exchanges + 1)
    if total.count < 2:
        return fit
    centre, projection, unit = fit_basis(total, classes, prompted=prompted)
    # Centring removes the label words' bias, but also a common class's lead; only gold can restore that.
    prompt_centre = bool(total.labelled) * total.z / total.count if prompted else NONE
    return replace(fit, centre=centre, projection=projection, unit=unit, prompt_centre=prompt_centre)


def request(fit: Fit, classes: int) -> SumClasses:
    """What to send to every device next, once there is a basis."""
    teacher = np.zeros((SPLITS, fit.projection.shape[1] + 1, classes), np.float32)
    teacher[:, -1] -= fit.prompt_centre if fit.prompted else 0
    first = SumClasses(
        centre=fit.centre, projection=fit.projection, unit=fit.unit, teacher=teacher, teacher_prompt_weight=1
    )
    if not fit.candidates.size:
        return first
    default, guarded = _default_mix(fit), _guarded_mix(fit)
    scales = default.scales + _GUARD_IN_TEACHER * (guarded.scales - default.scales)
    weight = default.prompt_weight + _GUARD_IN_TEACHER * (guarded.prompt_weight - default.prompt_weight)
    return first.but(
        teacher=_combine(fit, guard.Mix(scales, weight)).astype(np.float32),
        teacher_prompt_weight=weight,
        candidates=fit.candidates[:, :GROUPS].astype(np.float32),
        scales=guard.SCALES,
        prompt_weights=guard.PROMPT_WEIGHTS if fit.prompted else guard.PROMPT_WEIGHTS[:1],
        prompt_offset=fit.prompt_offset,
        log_shares=fit.log_shares,
    )


def finished(fit: Fit) -> bool:
    """Whether there is nothing more to ask."""
    # Gold labels that came only in the last pass have yet to teach, so they earn the spare exchange.
    settled = fit.passes >= _PASSES and not fit.gold_grew
    return bool(settled or fit.exchanges >= MAX_EXCHANGES)


def head(fit: Fit) -> Arrays:
    """The best head so far; empty until there is a prompt or a gold label to go by."""
    return _guarded_head(fit, split=GROUPS)


def held_out_head(fit: Fit) -> Arrays:
    """`head` with the same weights for its candidates, fitted without the gold labels of folds 0 and 1."""
    return _guarded_head(fit, split=0)


def gold_only_head(fit: Fit) -> Arrays:
    """The baseline that uses neither the prompt's logits nor self-training; empty without gold labels."""
    if not fit.gold_count:
        return {}
    scores = fit.log_likelihood if fit.scored else np.zeros((_GOLD_ONLY, len(guard.SCALES), 1))
    mix = guard.mean_mix(guard.posterior(scores[:_GOLD_ONLY, :, :1], _GOLD_ONLY))
    linear = np.tensordot(mix.scales, fit.candidates[:_GOLD_ONLY, -1], axes=1)
    counts = fit.gold[-1:, :, -1]
    linear[-1] += np.where(counts > 0, discriminant.log_shares(counts), _NEVER)[0]
    return _unproject(fit, linear, 0.0)


def estimate(fit: Fit) -> guard.Estimate | None:
    """The estimated accuracy of `head`; None until held-out gold labels have been scored."""
    if not fit.scored:
        return None
    belief = guard.posterior(fit.log_likelihood, _UNTAUGHT)
    return guard.estimate_accuracy(belief, fit.hits, round(fit.scored))


def refitted(fit: Fit, total: ClassSums) -> Fit:
    """On one exchange's totals. Nothing is added across exchanges, so nothing is counted twice."""
    if not total.count:
        return replace(fit, exchanges=fit.exchanges + 1)
    prompted, soft, known = fit.prompted, total.soft, fit.gold_count
    # Gold labels are too scarce to lose when their device misses an exchange, so the fullest sums are kept.
    if total.gold.any() and total.gold[..., -1].sum() >= known:
        gold, gold_scatter = map(discriminant.by_split, (total.gold, total.gold_scatter))
        fit = replace(fit, gold=gold, gold_scatter=gold_scatter)
    if total.scored and 2 * total.scored >= fit.gold_count:
        fit = replace(fit, scored=total.scored, log_likelihood=total.log_likelihood, hits=total.hits)
    fit = replace(fit, exchanges=fit.exchanges + 1, passes=fit.passes + 1, gold_grew=fit.gold_count > known)
    if not (prompted or fit.gold_count):
        return fit

    had_teacher = prompted or fit.candidates.size
    gold = fit.gold if fit.gold_count else np.zeros_like(soft)
    gold_scatter = fit.gold_scatter if fit.gold_count else np.zeros((SPLITS, len(total.scatter)))
    variance = discriminant.mean_variance(total.scatter, total.count)
    untaught = discriminant.gold_discriminants(gold, gold_scatter, variance, soft if prompted else None)
    taught = (fit.candidates if fit.candidates.size else untaught)[_UNTAUGHT:]
    if had_teacher:
        # No scores will follow the last pass, so its fit takes the place, and the scores, of the one before.
        kept = taught[:-_PER_STEP] if finished(fit) else taught
        taught = np.concatenate([kept, discriminant.taught_discriminants(soft, total.scatter, gold)])
        fit = replace(fit, shares=soft[-1, :, -1] / soft[-1, :, -1].sum())
    # Laid out as a checkpoint gives them back, since that decides how sums over them are rounded.
    fit = replace(fit, candidates=np.ascontiguousarray(np.concatenate([untaught, taught])))
    if not fit.gold_count:
        # Without labels, a label word's bias cannot be told from a common class: leave both in the prompt.
        return replace(fit, prompt_offset=np.zeros(soft.shape[:2]), log_shares=np.zeros(soft.shape[:2]))
    counts = discriminant.tempered_counts(soft, gold) if had_teacher else gold[..., -1]
    log_shares = np.where(prompted | (gold[..., -1] > 0), discriminant.log_shares(counts), _NEVER)
    return replace(fit, prompt_offset=discriminant.prompt_offset(soft, gold), log_shares=log_shares)


def _default_mix(fit: Fit) -> guard.Mix:
    """What to trust without scores: the newest discriminants and the prompt, in equal parts."""
    scales = np.zeros(len(fit.candidates))
    if not fit.gold_count:
        # Nothing can check self-training, so it may only nudge the prompt.
        scales[-_PER_STEP:] = guard.UNCHECKED_SCALE / _PER_STEP
        return guard.Mix(scales, 1.0)
    # Where there is a prompt, the first taught discriminants only echo it.
    echoes = _PER_STEP if fit.prompted else 0
    if len(scales) <= _UNTAUGHT + echoes:
        scales[_GOLD_ONLY] = guard.DEFAULT_SCALE
    else:
        scales[-_PER_STEP:] = guard.DEFAULT_SCALE / _PER_STEP
    return guard.Mix(scales, guard.DEFAULT_PROMPT_WEIGHT if fit.prompted else 0.0)


def _guarded_mix(fit: Fit) -> guard.Mix:
    if not fit.scored:
        return _default_mix(fit)
    mix = guard.mean_mix(guard.posterior(fit.log_likelihood, _UNTAUGHT))
    unscored = len(fit.candidates) - len(mix.scales)
    return guard.Mix(np.pad(mix.scales, (0, unscored)), mix.prompt_weight)


def _combine(fit: Fit, mix: guard.Mix) -> np.ndarray:
    """The map [S, k + 1, C] from ``[f, 1]`` to a mix's logits, all but the term in z."""
    linear = np.tensordot(mix.scales, fit.candidates, axes=1)
    linear[:, -1] += fit.log_shares - mix.prompt_weight * fit.prompt_offset
    return linear


def _guarded_head(fit: Fit, split: int) -> Arrays:
    if fit.candidates.size:
        mix = _guarded_mix(fit)
        return _unproject(fit, _combine(fit, mix)[split], mix.prompt_weight)
    prompt_alone = np.zeros((len(fit.projection.T) + 1, len(fit.prompt_centre)))
    return _unproject(fit, prompt_alone, 1) if fit.prompted else {}


def _unproject(fit: Fit, linear: np.ndarray, prompt_weight: float) -> Arrays:
    """A head as `apply_head` reads it. It is float64, since the bias cancels the features' large offsets."""
    if fit.unit:
        weight, bias = linear[:-1].T, linear[-1]
    else:
        weight = np.ascontiguousarray((fit.projection @ linear[:-1]).T)
        bias = linear[-1] - weight @ fit.centre
    basis = {"head_centre": fit.centre, "head_projection": fit.projection} if fit.unit else {}
    return basis | {
        "head_weight": weight,
        "head_bias": bias,
        "prompt_weight": np.array([prompt_weight], float),
    }
