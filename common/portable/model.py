"""An exported model: `Model(folder).predict(rows)`. It needs torch and, if pretrained, transformers."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from .filling import Filler
from .head import apply_head
from .networks import IMAGE_BODIES, NUMBER_BODIES
from .pooling import pooled
from .reading import Reading
from .values import Channels, has_input, is_blank, scaled

SETTINGS, HEAD, BODY = "classifier.json", "head.safetensors", "body.safetensors"


class Model:
    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        self.settings = settings = json.loads((folder / SETTINGS).read_bytes())
        self._head = safetensors.numpy.load_file(folder / HEAD)
        self._reading = Reading(**settings.get("reading", {}))
        if network := settings["network"]:
            if network in IMAGE_BODIES:
                self._body: Any = IMAGE_BODIES[network]()
            else:
                layout = (settings[key] for key in ("columns", "categories", "length", "scale"))
                self._channels = Channels(*layout)
                self._body = NUMBER_BODIES[network](*self._channels.shape)
            self._body.load_state_dict(safetensors.torch.load_file(folder / BODY))
            return
        import transformers

        kind = transformers.AutoModelForMaskedLM if settings["template"] else transformers.AutoModel
        self._body = kind.from_pretrained(folder, dtype=torch.float32).eval()
        if settings["kind"] == "text":
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            template, columns, length = (settings[key] for key in ("template", "columns", "max_length"))
            token_types = getattr(self._body.config, "type_vocab_size", 1)
            self._text = Filler(tokenizer, template, columns, length, self._reading, token_types)

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Each row's own keys, then `prediction` and `confidence`, which are None if it has no input."""
        return [{**row, **self._answer(row)} for row in rows]

    @torch.no_grad()
    def _answer(self, row: Mapping[str, Any]) -> dict[str, Any]:
        columns = self.settings["columns"]
        cells = [row[name] for name in columns if name in row]
        if 0 < len(cells) < len(columns):
            keys = list(row)
            raise ValueError(f"A row has the keys {keys}, and the model reads {columns}. Give it them all.")
        if self.settings["kind"] == "numbers" and cells:
            values = self._channels.read(cells)
            cells = [values] if has_input(values, self._head["input_scale"]) else []
        if all(map(is_blank, cells)):
            return {"prediction": None, "confidence": None}
        read = {"text": self._of_text, "image": self._of_image, "numbers": self._of_numbers}
        features, outputs = read[self.settings["kind"]](cells)
        logits = outputs @ torch.tensor(self._head["weight"]).T + torch.tensor(self._head["bias"])
        [logits] = apply_head(self._head, logits, features)
        if self.settings["range"]:
            low, high = self.settings["range"]
            share = (logits.clamp(-1, 1).item() + 1) / 2
            return {"prediction": low + share * (high - low), "confidence": None}
        confidence, at = logits.softmax(dim=0).max(dim=0)
        return {"prediction": self.settings["classes"][at], "confidence": confidence.item()}

    def _of_text(self, cells: list[Any]) -> tuple[Tensor, Tensor]:
        """Features, and what the class logits are linear in: under a prompt, the label words' logits."""
        texts = ("" if is_blank(cell) else str(cell) for cell in cells)
        tokens = self._text.encode([text.replace("\N{NO-BREAK SPACE}", " ").strip() for text in texts])
        ids, seen = torch.tensor([tokens.ids]), []
        if tokens.mask_at is None:
            types = {"token_type_ids": torch.tensor([tokens.types])} if tokens.second_at else {}
            dense = {name: torch.tensor(self._head[name]) for name in self._head if name.startswith("dense_")}
            features = pooled(self._body(input_ids=ids, **types).last_hidden_state, self._reading, dense)
            return features, features
        decoder = self._body.get_output_embeddings()
        with decoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            output = self._body(input_ids=ids, output_hidden_states=True)
        at_mask = (seen[0] if self.settings["transformed"] else output.hidden_states[-1])[:, tokens.mask_at]
        features = torch.cat([at_mask, output.hidden_states[-2].mean(dim=1)], dim=1)
        return features, output.logits[:, tokens.mask_at, self.settings["token_ids"]]

    def _of_image(self, cells: list[Any]) -> tuple[Tensor, Tensor]:
        from PIL import Image

        from .pixels import FORMATS, exceeds_thumbnail, square, thumbnail, whole

        with Path(cells[0]).open("rb") as file, Image.open(file, formats=FORMATS) as image:
            stored = whole(image) if self._reading.resize and exceeds_thumbnail(image) else thumbnail(image)
        pixels = torch.tensor(square(stored, self.settings["side"], self._reading))
        mean, spread = torch.tensor(self._head["input_scale"])
        hidden = self._body(((pixels / 255 - mean) / spread).permute(2, 0, 1)[None])
        if not self.settings["network"]:
            hidden = hidden.last_hidden_state  # a ResNet's maps, or a transformer's tokens
            if hidden.ndim == 4:
                hidden = hidden.mean(dim=(2, 3))
            else:
                hidden = torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)
        return hidden, hidden

    def _of_numbers(self, cells: list[Any]) -> tuple[Tensor, Tensor]:
        features = self._body(torch.tensor(scaled(cells[0], self._head["input_scale"]))[None])
        return features, features
