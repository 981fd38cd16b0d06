"""Which of a pretrained model's parameters move."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Tune

_QUERIES_AND_VALUES = (".query", ".value", ".q_lin", ".v_lin", ".q_proj", ".v_proj")


def find_layers(model: Any) -> list[nn.Module]:
    """The transformer layers, bottom first: the list of modules that holds the most parameters."""
    lists = [module for module in model.base_model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f"{type(model).__name__} has no layers to tune. Choose a transformer encoder.")
    return list(max(lists, key=lambda layers: sum(tensor.numel() for tensor in layers.parameters())))


def frozen_depth(tune: Tune, depth: int) -> int:
    """A model with fewer layers than `tune.layers` has all of them tuned."""
    return 0 if tune.layers == "all" else max(0, depth - tune.layers)


def choose_trainable(model: Any, layers: Sequence[nn.Module], tune: Tune) -> None:
    """Set `requires_grad`. The output bias stays put: the classifier trains the label words' share."""
    top = layers[frozen_depth(tune, len(layers)) :]
    model.requires_grad_(False)
    if tune.rule == "head":
        return
    if tune.rule == "lora":
        _add_lora(model, top, tune.rank)
        return

    in_body = set(model.base_model.parameters())
    head = {name: tensor for name, tensor in model.named_parameters() if tensor not in in_body}
    per_token = {tensor for tensor in head.values() if len(tensor) == model.config.vocab_size}
    if tune.rule == "all" and tune.layers == "all":
        moving = set(model.parameters())
    else:
        named = [item for layer in top for item in layer.named_parameters()]
        has_biases = any(name.endswith("bias") for name, _ in named)
        if tune.rule != "all" and not tune.full_layers and not has_biases:
            raise InputError('This model\'s layers have no biases. Set tune.rule = "lora".')
        named += head.items()
        moving = {tensor for name, tensor in named if tune.rule == "all" or name.endswith("bias")}
        moving.update(tensor for layer in top[::-1][: tune.full_layers] for tensor in layer.parameters())
    for tensor in moving - per_token:
        tensor.requires_grad_(True)


def _add_lora(model: Any, layers: Sequence[nn.Module], rank: int) -> None:
    """On the query and value projections, or on every linear layer where they have unfamiliar names."""
    import peft

    inside = {module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear)}
    linear = [name for name, module in model.named_modules() if module in inside]
    if not linear:
        raise InputError('This model has no linear layers for LoRA. Set tune.rule = "bias".')
    targets = [name for name in linear if name.endswith(_QUERIES_AND_VALUES)]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets or linear)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, model)
