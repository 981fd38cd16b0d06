"""FedPA where the optimum is known. Devices' SGD is plain numpy; the delta and server's step are ours."""

from dataclasses import dataclass

import numpy as np

from benchmarks.frame import Bench, plot, print_table
from fewfed.common.recipe.schema import Merge
from fewfed.common.seeds import generator
from fewfed.common.stats.posterior import posterior_delta
from fewfed.strategies.core.merge import Momentum, server_step

_WIDTH, _DEVICES, _ROWS, _BATCH = 10, 10, 500, 10
_RATE, _ROUNDS = 0.5, 60
_BURN_IN, _STEPS_A_SAMPLE, _RHO = 100, 50, 100.0
_SAMPLES = [4, 10, 20, 50]
_STEPS = [1, 10, 100, *(_BURN_IN + _STEPS_A_SAMPLE * count for count in _SAMPLES)]
_REPEATS = 40  # of one round, for the delta's bias and variance


@dataclass(frozen=True)
class Problems:
    """Several federations, which train in step. Each device has its own covariance and its own optimum."""

    inputs: np.ndarray  # [problems, devices, rows, width]
    targets: np.ndarray

    @classmethod
    def drawn(cls, seeds: range) -> "Problems":
        inputs, targets = [], []
        for random in (generator(seed, "least squares") for seed in seeds):
            rotations = np.linalg.qr(random.standard_normal((_DEVICES, _WIDTH, _WIDTH)))[0]
            spread = np.geomspace(0.1, 1, _WIDTH) ** 0.5
            inputs.append(random.standard_normal((_DEVICES, _ROWS, _WIDTH)) * spread @ rotations)
            optima = random.standard_normal((_DEVICES, _WIDTH, 1))
            targets.append((inputs[-1] @ optima)[..., 0] + random.standard_normal((_DEVICES, _ROWS)))
        return cls(np.stack(inputs), np.stack(targets))

    def optima(self) -> np.ndarray:
        pairs = zip(self.inputs, self.targets, strict=True)
        return np.stack([np.linalg.lstsq(x.reshape(-1, _WIDTH), y.ravel())[0] for x, y in pairs])

    def gradients(self, weights: np.ndarray) -> np.ndarray:
        """Of each device's whole loss, which is its exact posterior delta up to a factor that all share."""
        errors = np.einsum("pdrw,pw->pdr", self.inputs, weights) - self.targets
        return np.einsum("pdr,pdrw->pdw", errors, self.inputs) / _ROWS

    def deltas(
        self, weights: np.ndarray, steps: int, posterior: bool, random: np.random.Generator
    ) -> np.ndarray:
        """The mean over devices: [problems, width]."""
        local, iterates = np.repeat(weights[:, None], _DEVICES, axis=1), []
        for rows in random.integers(_ROWS, size=(steps, _BATCH)):
            inputs = self.inputs[:, :, rows]
            errors = np.einsum("pdrw,pdw->pdr", inputs, local) - self.targets[:, :, rows]
            local = local - _RATE / _BATCH * np.einsum("pdr,pdrw->pdw", errors, inputs)
            iterates.append(local)
        if not posterior:
            return weights - local.mean(axis=1)
        samples = np.reshape(iterates[_BURN_IN:], (-1, _STEPS_A_SAMPLE, *local.shape)).mean(axis=1)
        each = [posterior_delta(weights[at[0]], samples[:, *at], _RHO) for at in np.ndindex(local.shape[:2])]
        return np.reshape(each, local.shape).mean(axis=1)


def _distances(problems: Problems, steps: int, posterior: bool) -> np.ndarray:
    """From the optimum, at the end. FedPA's published delta is far longer, so its server's rate is lower."""
    weights, random = np.zeros_like(problems.optima()), generator("batches")
    merge = Merge(rate=5e-4 if posterior else 1.0)
    for _ in range(_ROUNDS):
        weights, _ = server_step(
            weights, weights - problems.deltas(weights, steps, posterior, random), Momentum(), merge
        )
    return np.linalg.norm(weights - problems.optima(), axis=1)


def _bias_and_variance(problems: Problems, steps: int, posterior: bool) -> tuple[float, float]:
    """Of the merged delta's direction at the start, against the true gradient's, since lengths differ."""
    start, random = np.zeros_like(problems.optima()), generator("repeats")
    deltas = np.stack([problems.deltas(start, steps, posterior, random) for _ in range(_REPEATS)])
    truth = problems.gradients(start).mean(axis=1)
    deltas /= np.linalg.norm(deltas.mean(axis=0), axis=1, keepdims=True)
    bias = np.linalg.norm(deltas.mean(axis=0) - truth / np.linalg.norm(truth, axis=1, keepdims=True), axis=1)
    return bias.mean(), deltas.var(axis=0, ddof=1).sum(axis=1).mean()


def least_squares(bench: Bench) -> None:
    problems, methods = (
        Problems.drawn(bench.seeds(5)),
        {"FedAvg": (_STEPS, False), "FedPA": (_STEPS[3:], True)},
    )
    rows, bias, variance = [], Momentum(), {}
    for name, (counts, posterior) in methods.items():
        ends = {steps: _distances(problems, steps, posterior) for steps in counts}
        rows.append(
            [
                name,
                *(
                    f"{ends[at].mean():.2f} ± {ends[at].std(ddof=1):.2f}" if at in ends else ""
                    for at in _STEPS
                ),
            ]
        )
        noise = {steps: _bias_and_variance(problems, steps, posterior) for steps in counts}
        bias[name], variance[name] = ({steps: pair[at] for steps, pair in noise.items()} for at in (0, 1))
    print_table(["Local steps", *_STEPS], rows)
    panels = {("local steps", "bias of the direction"): bias, ("local steps", "its variance"): variance}
    plot(bench.out / "fedpa-delta.png", panels)
