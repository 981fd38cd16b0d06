"""The server half of the moment head: a resumable step machine of pure functions.

    memory = start(classes)
    while not finished(memory):
        memory = absorb(memory, replies_to(request(memory)))

The first exchange fixes a basis. Each later one brings fresh class sums under a teacher's soft labels, and
held-out scores for the candidate discriminants so far; the server then fits new candidates. Shapes are as in
`common.moments`. All memory is contiguous arrays, so that it can be saved as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.moments import GROUPS, SPLITS, unit_rows
from fewfed.strategies.auto import discriminant, guard
from fewfed.strategies.auto.basis import fit_basis

MAX_EXCHANGES = 7
_PASSES = 5  # Exchanges of class sums. With the basis, that leaves one exchange spare.
_GOLD_ONLY = len(discriminant.GOLD_SHRINKAGES)
_UNTAUGHT = _GOLD_ONLY + 1  # Candidates are ordered: gold only, seeded, then each step of self-training.
_PER_STEP = len(discriminant.TAUGHT_SHRINKAGES)
# The guard's share in the teacher. Alone it is timid early on, when no candidate is good yet.
_GUARD_IN_TEACHER = 0.5
_BASIS = ("centre", "projection", "unit")
_NEVER = -1e4  # The logit of a class about which nothing is known.


@dataclass(frozen=True)
class Head:
    """A linear classifier: ``logits = x @ weight.T + bias + prompt_weight * z``.

    Their softmax is calibrated on held-out gold labels, if there were any. The arrays are float64, because
    the bias cancels the features' offsets, which may be large. With a ``basis``, x stands for the unit vector
    of ``(x - centre) @ projection``.
    """

    weight: np.ndarray  # [C, d]
    bias: np.ndarray  # [C]
    prompt_weight: float
    basis: tuple[np.ndarray, np.ndarray] | None = None  # centre and projection

    def logits(self, x: np.ndarray, z: np.ndarray | None) -> np.ndarray:
        """Logits [n, C] for features [n, d] and, if the head uses a prompt, label-word logits [n, C]."""
        if z is None and self.prompt_weight:
            raise ValueError("This head was fitted with a prompt; give the label words' logits.")
        if self.basis:
            x = unit_rows((x - self.basis[0]) @ self.basis[1])
        return x @ self.weight.T + self.bias + (0.0 if z is None else self.prompt_weight * z)


def start(classes: int) -> Arrays:
    """The memory before the first exchange."""
    if classes < 2:
        raise ValueError(f"Got {classes} classes; a classifier needs at least 2.")
    return {name: np.array([n]) for name, n in (("classes", classes), ("exchanges", 0), ("passes", 0))}


def request(memory: Arrays) -> Arrays:
    """What to send to every device next."""
    asked = {"classes": memory["classes"]}
    if "projection" not in memory:
        return asked
    if "candidates" in memory:
        default, guarded = _default_mix(memory), _guarded_mix(memory)
        scales = default.scales + _GUARD_IN_TEACHER * (guarded.scales - default.scales)
        weight = default.prompt_weight + _GUARD_IN_TEACHER * (guarded.prompt_weight - default.prompt_weight)
        teacher = _combine(memory, guard.Mix(scales, weight))
        asked |= {
            "candidates": memory["candidates"][:, :GROUPS].astype(np.float32),
            "scales": guard.SCALES,
            "prompt_weights": guard.PROMPT_WEIGHTS if "prompt_centre" in memory else guard.PROMPT_WEIGHTS[:1],
            "prompt_offset": memory["prompt_offset"],
            "log_shares": memory["log_shares"],
        }
    else:
        weight = 1.0
        teacher = np.zeros((SPLITS, memory["projection"].shape[1] + 1, int(memory["classes"][0])))
        teacher[:, -1] -= memory.get("prompt_centre", 0.0)
    asked |= {"teacher": teacher.astype(np.float32), "teacher_prompt_weight": np.array([weight])}
    return _contiguous(asked | {name: memory[name] for name in _BASIS if name in memory})


def absorb(memory: Arrays, replies: Mapping[str, Arrays]) -> Arrays:
    """The memory after the replies to ``request(memory)``, by device name. Any devices may be missing.

    An exchange that brings no examples is asked again, while exchanges remain.
    """
    # A fixed order makes the result independent of who answered first.
    useful = [replies[name] for name in sorted(replies) if replies[name]["count"][0] > 0]
    total = _total(useful)
    memory = memory | {"exchanges": memory["exchanges"] + 1}
    if "projection" in memory:
        return _contiguous(_refit(memory, total)) if useful else memory
    if not useful or total["count"][0] < 2:
        return memory
    if prompted := "z" in total:
        if not all("z" in reply for reply in useful):
            raise ValueError("Only some devices use a prompt; give all of them the same recipe.")
        # Centring removes the label words' bias, but also a common class's lead; only gold can restore that.
        memory["prompt_centre"] = bool(total["labelled"][0]) * total["z"] / total["count"]
    return memory | fit_basis(total, len(useful), int(memory["classes"][0]), prompted=prompted)


def finished(memory: Arrays) -> bool:
    """Whether there is nothing more to ask."""
    # Gold labels that came only in the last pass have yet to teach, so they earn the spare exchange.
    settled = memory["passes"][0] >= _PASSES and not memory["gold_grew"][0]
    return bool(settled or memory["exchanges"][0] >= MAX_EXCHANGES)


def head(memory: Arrays) -> Head | None:
    """The best head so far; None until there is a prompt or a gold label to go by."""
    return _guarded_head(memory, split=GROUPS)


def held_out_head(memory: Arrays) -> Head | None:
    """`head` with the same weights for its candidates, fitted without the gold labels of folds 0 and 1."""
    return _guarded_head(memory, split=0)


def gold_only_head(memory: Arrays) -> Head | None:
    """The baseline that uses neither the prompt's logits nor self-training; None without gold labels."""
    if not _gold_count(memory):
        return None
    scores = memory.get("log_likelihood", np.zeros((_GOLD_ONLY, len(guard.SCALES), 1)))
    mix = guard.mean_mix(guard.posterior(scores[:_GOLD_ONLY, :, :1], _GOLD_ONLY))
    linear = np.tensordot(mix.scales, memory["candidates"][:_GOLD_ONLY, -1], axes=1)
    counts = memory["gold"][-1:, :, -1]
    linear[-1] += np.where(counts > 0, discriminant.log_shares(counts), _NEVER)[0]
    return _unproject(memory, linear, 0.0)


def estimate(memory: Arrays) -> guard.Estimate | None:
    """The estimated accuracy of `head`; None until held-out gold labels have been scored."""
    if "scored" not in memory:
        return None
    belief = guard.posterior(memory["log_likelihood"], _UNTAUGHT)
    return guard.estimate_accuracy(belief, memory["hits"], int(memory["scored"][0]))


def class_shares(memory: Arrays) -> np.ndarray | None:
    """Estimated shares [C] among the examples of the last exchange; None until some have been classified."""
    return memory.get("shares")


def _refit(memory: Arrays, total: Arrays) -> Arrays:
    """Fit on one exchange's totals. Nothing is added across exchanges, so nothing is counted twice."""
    prompted, soft, known = "prompt_centre" in memory, total["soft"], _gold_count(memory)
    memory = memory | {"passes": memory["passes"] + 1}
    # Gold labels are too scarce to lose when their holder misses an exchange, so the fullest sums are kept.
    if "gold" in total and total["gold"][..., -1].sum() >= known:
        memory |= {name: discriminant.by_split(total[name]) for name in ("gold", "gold_scatter")}
    if "scored" in total and 2 * total["scored"][0] >= _gold_count(memory):
        memory |= {name: total[name] for name in ("scored", "log_likelihood", "hits")}
    memory["gold_grew"] = np.array([_gold_count(memory) > known], dtype=np.int64)
    if not prompted and "gold" not in memory:
        return memory

    had_teacher = prompted or "candidates" in memory
    gold = memory.get("gold", np.zeros_like(soft))
    gold_scatter = memory.get("gold_scatter", np.zeros((SPLITS, len(total["scatter"]))))
    variance = discriminant.mean_variance(total["scatter"], total["count"][0])
    untaught = discriminant.gold_discriminants(gold, gold_scatter, variance, soft if prompted else None)
    taught = memory.get("candidates", untaught)[_UNTAUGHT:]
    if had_teacher:
        # No scores will follow the last pass, so its fit takes the place, and the scores, of the one before.
        kept = taught[:-_PER_STEP] if finished(memory) else taught
        taught = np.concatenate([kept, discriminant.taught_discriminants(soft, total["scatter"], gold)])
        memory["shares"] = soft[-1, :, -1] / soft[-1, :, -1].sum()
    memory["candidates"] = np.concatenate([untaught, taught])
    if "gold" not in memory:
        # Without labels, a label word's bias cannot be told from a common class: leave both in the prompt.
        return memory | {name: np.zeros(soft.shape[:2]) for name in ("prompt_offset", "log_shares")}
    counts = discriminant.tempered_counts(soft, gold) if had_teacher else gold[..., -1]
    return memory | {
        "prompt_offset": discriminant.prompt_offset(soft, gold),
        "log_shares": np.where(prompted | (gold[..., -1] > 0), discriminant.log_shares(counts), _NEVER),
    }


def _default_mix(memory: Arrays) -> guard.Mix:
    """What to trust without scores: the newest discriminants and the prompt, in equal parts."""
    scales = np.zeros(len(memory["candidates"]))
    if not _gold_count(memory):
        # Nothing can check self-training, so it may only nudge the prompt.
        scales[-_PER_STEP:] = guard.UNCHECKED_SCALE / _PER_STEP
        return guard.Mix(scales, 1.0)
    # Where there is a prompt, the first taught discriminants only echo it.
    echoes = _PER_STEP if "prompt_centre" in memory else 0
    if len(scales) <= _UNTAUGHT + echoes:
        scales[_GOLD_ONLY] = guard.DEFAULT_SCALE
    else:
        scales[-_PER_STEP:] = guard.DEFAULT_SCALE / _PER_STEP
    return guard.Mix(scales, guard.DEFAULT_PROMPT_WEIGHT if "prompt_centre" in memory else 0.0)


def _guarded_mix(memory: Arrays) -> guard.Mix:
    if "scored" not in memory:
        return _default_mix(memory)
    mix = guard.mean_mix(guard.posterior(memory["log_likelihood"], _UNTAUGHT))
    unscored = len(memory["candidates"]) - len(mix.scales)
    return guard.Mix(np.pad(mix.scales, (0, unscored)), mix.prompt_weight)


def _combine(memory: Arrays, mix: guard.Mix) -> np.ndarray:
    """The map [S, k + 1, C] from ``[f, 1]`` to a mix's logits, all but the term in z."""
    linear = np.tensordot(mix.scales, memory["candidates"], axes=1)
    linear[:, -1] += memory["log_shares"] - mix.prompt_weight * memory["prompt_offset"]
    return linear


def _guarded_head(memory: Arrays, split: int) -> Head | None:
    if "candidates" in memory:
        mix = _guarded_mix(memory)
        return _unproject(memory, _combine(memory, mix)[split], mix.prompt_weight)
    if "prompt_centre" in memory:
        classes = len(memory["prompt_centre"])
        return Head(np.zeros((classes, len(memory["centre"]))), np.zeros(classes), 1.0)
    return None


def _unproject(memory: Arrays, linear: np.ndarray, prompt_weight: float) -> Head:
    if "unit" in memory:
        return Head(linear[:-1].T, linear[-1], prompt_weight, (memory["centre"], memory["projection"]))
    weight = np.ascontiguousarray((memory["projection"] @ linear[:-1]).T)
    return Head(weight, linear[-1] - weight @ memory["centre"], prompt_weight)


def _gold_count(memory: Arrays) -> float:
    return float(memory["gold"][-1, :, -1].sum()) if "gold" in memory else 0.0


def _total(replies: Sequence[Arrays]) -> Arrays:
    total: Arrays = {}
    for reply in replies:
        for name, array in reply.items():
            total[name] = total.get(name, 0.0) + array.astype(np.float64)
    return total


def _contiguous(arrays: Arrays) -> Arrays:
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}
