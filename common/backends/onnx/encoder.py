"""A prepared graph behind the encoder seam: a task's rows in, features out."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from fewfed.common.backends.onnx.session import Session
from fewfed.common.data.examples import Inputs
from fewfed.common.data.pictures import pixels_of
from fewfed.common.errors import InputError
from fewfed.common.models.encoder import Embedded, Encoder
from fewfed.common.models.source import Source
from fewfed.common.models.tokens import TextEncoder
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune


def build_encoder(source: Source, task: Task, tune: Tune, seed: int = 0) -> Encoder:
    """`source` has a prepared folder."""
    return (OnnxImageEncoder if task.kind == "image" else OnnxTextEncoder)(source, task, tune)


class OnnxEncoder(Encoder):
    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__(source, task, tune)
        self.session = Session(source.folder, source.graph)
        manifest = self.session.manifest
        self.feature_width = manifest.width
        made = _use("image" if manifest.side else "text", manifest.masked, manifest.depth)
        if made != (wanted := _use(task.kind or "text", task.prompted, tune.depth)):
            raise InputError(
                f"{source.name} was prepared for {made}, not {wanted}. Prepare it for this task."
            )

    def cache_space(self, precision: str) -> str:
        """The graph alone decides the precision."""
        return f"{self.source.backend} {self.source.graph}"

    def for_training(self) -> NoReturn:
        raise InputError(f'{self.source.name} is frozen on the light path. Train it with backend = "torch".')

    def load(self, model: Arrays) -> None:
        if len(model.get("weights", ())):
            raise InputError(
                f"These are tuned weights, and a prepared {self.source.name} is frozen. Run them on torch."
            )

    def use_threads(self, count: int) -> None:
        self.session.use_threads(count)

    def worker_bytes(self, batch: int) -> int:
        """Loading holds the weights twice, and a tokenizer takes many times its file."""
        graph, *others = (path.stat().st_size for path in self.session.prepared.files)
        return super().worker_bytes(batch) + 2 * graph + 30 * sum(others)


class OnnxTextEncoder(OnnxEncoder):
    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__(source, task, tune)
        manifest = self.session.manifest
        self.text = TextEncoder(
            self.session.tokenizer(), task, manifest.positions, source.reading, manifest.token_types
        )
        self._verbalizer = self.text.verbalizer() if task.prompted else None

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        texts, words = [self.text.encode(row) for row in rows], self._verbalizer
        self.work.flops += sum(self.session.flops(text.length) for text in texts)
        token_ids = words.token_ids if words else ()
        features, logits = zip(*(self.session.text(text, token_ids) for text in texts), strict=True)
        return np.stack(features), np.stack([words.shares @ each for each in logits]) if words else None


class OnnxImageEncoder(OnnxEncoder):
    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        side = self.session.manifest.side
        assert side
        self.work.flops += len(rows) * self.session.flops()
        pictures = (pixels_of(row[0], side, self.source.reading) for row in rows)
        return np.stack([self.session.image(pixels) for pixels in pictures]), None


def _use(kind: str, prompted: bool, depth: int | None) -> str:
    return f"{kind} input{' under a prompt' * prompted}{f' at depth {depth}' * bool(depth)}"
