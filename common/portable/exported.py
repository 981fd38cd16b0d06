"""What both formats of an exported model share: from a row to its inputs, and from logits to an answer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import number_features
from .filling import Filler
from .head import softmax
from .reading import Reading
from .values import Channels, has_input, is_blank, scaled

SETTINGS = "classifier.json"
Feeds = dict[str, np.ndarray]


def read_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / SETTINGS).read_bytes())


class Preprocessor:
    """Of one model, or one member of an ensemble. Only text needs a `tokenizer`, and numbers `arrays`."""

    def __init__(self, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], tokenizer: Any) -> None:
        self._settings, self._arrays = settings, arrays
        self._reading = Reading(**settings.get("reading", {}))
        if settings["kind"] == "text":
            template, columns, length = (settings[key] for key in ("template", "columns", "max_length"))
            self._text = Filler(tokenizer, template, columns, length, self._reading, settings["token_types"])
        elif settings["kind"] == "numbers":
            self.channels = Channels(*(settings[key] for key in ("columns", "categories", "length", "scale")))

    def __call__(self, cells: Sequence[Any]) -> Feeds:
        """Empty if the row has no input."""
        if all(map(is_blank, cells)):
            return {}
        read = {"text": self._of_text, "image": self._of_image, "numbers": self._of_numbers}
        return read[self._settings["kind"]](cells)

    def of_values(self, values: np.ndarray) -> Feeds:
        """From [channels, length]. Where features are fixed, they are all preprocessing."""
        network, scale = self._settings["network"], self._arrays["input_scale"]
        if fixed := network in number_features.MODELS:
            values = number_features.measures(network, self.channels, values[None])
        if not has_input(values, scale):
            return {}
        values = number_features.features(values, self._arrays) if fixed else scaled(values, scale)[None]
        return {"values": values.astype(np.float32)}

    def _of_text(self, cells: Sequence[Any]) -> Feeds:
        texts = ("" if is_blank(cell) else str(cell) for cell in cells)
        tokens = self._text.encode([text.replace("\N{NO-BREAK SPACE}", " ").strip() for text in texts])
        feeds: dict[str, Sequence] = {"ids": [tokens.ids], "positions": range(tokens.length)}
        feeds |= {"types": tokens.types} if tokens.mask_at is None else {"mask_at": [tokens.mask_at]}
        return {name: np.array(values, np.int64) for name, values in feeds.items()}

    def _of_image(self, cells: Sequence[Any]) -> Feeds:
        from PIL import Image

        from .pixels import FORMATS, exceeds_thumbnail, square, thumbnail, whole

        with Path(cells[0]).open("rb") as file, Image.open(file, formats=FORMATS) as image:
            stored = whole(image) if self._reading.resize and exceeds_thumbnail(image) else thumbnail(image)
        return {"pixels": square(stored, self._settings["side"], self._reading)[None]}

    def _of_numbers(self, cells: Sequence[Any]) -> Feeds:
        return self.of_values(self.channels.read(cells))


class Exported:
    """A format sets `preprocessors`, one for each of `folders`, and gives `outputs`."""

    preprocessors: list[Preprocessor]

    def __init__(self, folder: str | Path) -> None:
        self.settings = read_settings(Path(folder))
        self.folders = [Path(folder, name) for name in self.settings["members"]]

    def outputs(self, feeds: Sequence[Feeds]) -> tuple[np.ndarray, bool | None]:
        """One row's logits and whether it is unfamiliar, from each member's inputs."""
        raise NotImplementedError

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Each row's own keys, then `prediction`, `confidence` and `unfamiliar`: None if it has no input."""
        return [{**row, **self._answer(row)} for row in rows]

    def _answer(self, row: Mapping[str, Any]) -> dict[str, Any]:
        columns = self.settings["columns"]
        cells = [row[name] for name in columns if name in row]
        if 0 < len(cells) < len(columns):
            keys = list(row)
            raise ValueError(f"A row has the keys {keys}, and the model reads {columns}. Give it them all.")
        if not all(feeds := [preprocess(cells) for preprocess in self.preprocessors]):
            return {"prediction": None, "confidence": None, "unfamiliar": None}
        logits, unfamiliar = self.outputs(feeds)
        if self.settings["range"]:
            low, high = self.settings["range"]
            share = (logits.clip(-1, 1).item() + 1) / 2
            return {"prediction": low + share * (high - low), "confidence": None, "unfamiliar": unfamiliar}
        best = self.settings["classes"][logits.argmax()]
        return {"prediction": best, "confidence": softmax(logits).max().item(), "unfamiliar": unfamiliar}
