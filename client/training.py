"""Local training: a few epochs of AdamW over labelled examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from fewfed.common.features import Features, Watcher, in_parts
from fewfed.common.head import apply_head
from fewfed.common.messages import Arrays
from fewfed.common.recipe.schema import Update
from fewfed.common.text.classifier import TextClassifier

# Activations kept for the backward pass grow with tokens times tuned layers. Larger batches go in parts.
MOST_TOKEN_LAYERS = 2048
_WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class Labelled:
    features: Features
    position: int
    label: int
    weight: float = 1.0


def train(
    classifier: TextClassifier,
    examples: Sequence[Labelled],
    model: Arrays,
    update: Update,
    random: np.random.Generator,
    watcher: Watcher,
) -> float:
    """Move the classifier's weights, and return the mean loss of the first epoch.

    As in FeS, the optimiser is fresh, its rate falls linearly to zero, and gradients are clipped to norm 1.
    """
    torch.manual_seed(int(random.integers(2**63)))
    optimiser = torch.optim.AdamW(_parameter_groups(classifier, update.rate))
    steps_per_epoch = math.ceil(len(examples) / update.batch)
    steps = steps_per_epoch * update.epochs
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    first_epoch_loss = 0.0
    for epoch in range(update.epochs):
        batches = np.array_split(random.permutation(len(examples)), steps_per_epoch)
        for step, positions in enumerate(batches, epoch * steps_per_epoch + 1):
            batch = [examples[at] for at in positions]
            texts = [example.features.prepared(example.position) for example in batch]
            for span in in_parts(
                [text.tokens for text in texts], MOST_TOKEN_LAYERS // classifier.tuned_depth
            ):
                part = batch[span]
                logits = apply_head(model, *part[0].features.forward(texts[span]))
                labels = torch.tensor([example.label for example in part], device=logits.device)
                losses = functional.cross_entropy(logits, labels, reduction="none")
                weights = losses.new_tensor([example.weight for example in part])
                (losses @ weights / len(batch)).backward()
                first_epoch_loss += 0 if epoch else losses.sum().item()
            torch.nn.utils.clip_grad_norm_(classifier.trainable.values(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
            watcher.advance(step, steps)
    return first_epoch_loss / len(examples)


def _parameter_groups(classifier: TextClassifier, rate: float | None) -> list[dict[str, object]]:
    """Each kind of tensor has its own default rate. Only matrices decay."""
    tensors = classifier.trainable
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, tensor in tensors.items():
        if name.startswith("head.") or "lora_" in name:
            default = 1e-3
        elif classifier.tune.rule == "all" or name.removesuffix("bias") + "weight" in tensors:
            default = 2e-5  # a whole module, bias included
        else:
            default = 2e-3
        groups.setdefault((rate or default, _WEIGHT_DECAY if tensor.ndim > 1 else 0), []).append(tensor)
    return [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
