"""Load a Hugging Face model, running no code of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from fewfed.common.errors import InputError
from fewfed.common.models.declared import module_folders
from fewfed.common.models.source import Source, public_name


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
