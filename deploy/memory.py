"""How much memory a worker will need, and the deepest layer plan that fits a budget."""

from typing import Any

from fewfed.common.errors import InputError
from fewfed.common.models.features import MOST_TOKEN_LAYERS, SCORING_TOKENS
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Recipe, Tune
from fewfed.common.text.classifier import TextClassifier

_RUNTIME_BYTES = 430e6  # Python, torch, transformers and a tokenizer
_COPIES_OF_TRAINED = 9  # gradients, AdamW's two moments, and the messages in and out
_MARGIN = 1.05


def worker_bytes(classifier: TextClassifier, batch: int) -> int:
    """An upper estimate, for the longest texts."""
    config: Any = classifier.model.config
    weights = sum(tensor.nbytes for tensor in classifier.parameters())
    trained = sum(tensor.nbytes for tensor in classifier.trainable.values())
    length, depth = classifier.text.max_length, classifier.tuned_depth
    token_layers = max(length * depth, min(MOST_TOKEN_LAYERS, batch * length * depth))
    training = 4 * token_layers * (16 * config.hidden_size + 3 * config.num_attention_heads * length)
    scoring = 4 * SCORING_TOKENS * (14 * config.hidden_size + (0 if classifier.fast else config.vocab_size))
    return round(_MARGIN * (_RUNTIME_BYTES + weights + _COPIES_OF_TRAINED * trained + max(training, scoring)))


def within_budget(recipe: Recipe, source: Source) -> Recipe:
    """Under `tune.rule = "plan"`, give up full layers, then bias-only ones, until a worker fits."""
    budget, tune = recipe.budget.memory_bytes, recipe.tune
    while budget is not None:
        classifier = TextClassifier(source, recipe.task, tune)
        if (needed := worker_bytes(classifier, recipe.update.batch)) <= budget:
            break
        if (smaller := _smaller(tune, classifier.tuned_depth)) is None:
            advice = "" if tune.rule == "plan" else ', set tune.rule = "plan"'
            raise InputError(
                f"budget.memory_bytes is {budget}, and the smallest budget that would work is {needed}. "
                f"Raise it{advice}, or choose a smaller model."
            )
        tune = smaller
    return recipe.changed(tune=tune)


def _smaller(tune: Tune, depth: int) -> Tune | None:
    if tune.rule != "plan" or (depth, tune.full_layers) == (1, 0):
        return None
    full = min(depth, tune.full_layers)
    return tune.model_copy(update={"full_layers": full - 1} if full else {"layers": depth - 1})
