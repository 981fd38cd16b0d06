"""Load a Hugging Face model, running no code of its own, and choose which of its parameters move."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from fewfed.common.errors import InputError
from fewfed.common.models.declared import module_folders
from fewfed.common.models.source import Source, public_name
from fewfed.common.recipe.schema import Tune

_QUERIES_AND_VALUES = (".query", ".value", ".q_lin", ".v_lin", ".q_proj", ".v_proj")


def load_pretrained(source: Source, *, masked: bool, depth: int | None = None) -> Any:
    """In evaluation mode; with its language-model head if `masked`. Layers above `depth` are never read."""
    kind: Any = transformers.AutoModelForMaskedLM if masked else transformers.AutoModel
    model_name, wanted = public_name(source.name), "a masked language model" if masked else "an encoder"
    with _explained(source, wanted):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    if depth and depth > (layers := getattr(config, "num_hidden_layers", 0)):
        raise InputError(f"{model_name} has {layers} layers, not {depth}. Lower levels.depths or tune.depth.")
    with _explained(source, wanted):
        config.update({"num_hidden_layers": depth} if depth else {})
        options = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
        model, report = kind.from_pretrained(source.folder, config=config, **options)
    if any("pooler" not in name for name in report["missing_keys"]):
        raise InputError(
            f"{model_name} has no trained {'language-model head' if masked else 'encoder'}. "
            "Choose a masked language model such as FacebookAI/roberta-base, "
            "or replace the template with task.inputs."
        )
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # unused, and untrained in many checkpoints
    return model.eval()


def load_dense(source: Source) -> dict[str, torch.Tensor]:
    """The layers after a sentence encoder's pooling, named as `pooled` reads them."""
    if not source.reading.dense:
        return {}
    with _explained(source, "a sentence encoder"):
        return {
            f"dense_{at}_{name.removeprefix('linear.')}": tensor.float()
            for at, folder in enumerate(module_folders(source.folder, "Dense"))
            for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
        }


def load_tokenizer(source: Source) -> Any:
    with _explained(source, "a text model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        name = public_name(source.name)
        raise InputError(f"{name} has no usable tokenizer. Add its tokenizer.json to the folder.")
    return tokenizer


@contextmanager
def _explained(source: Source, wanted: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # transformers, tokenizers and safetensors share no base for their errors
        reason = str(error).replace(str(source.folder), source.folder.name).partition("\n")[0][:200]
        raise InputError(
            f"Cannot load {public_name(source.name)} as {wanted}: {reason} "
            "Choose a model such as FacebookAI/roberta-base for text, or facebook/dinov2-small for images."
        ) from None


def save_stock(model: Any, folder: Path) -> None:
    """With any LoRA matrices folded into the weights. The model is left that way."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.set_submodule(name, module.base_layer)
    vars(model).pop("peft_config", None)
    model.save_pretrained(folder)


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
