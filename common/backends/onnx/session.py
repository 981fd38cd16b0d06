"""Run a prepared graph on one row at a time, since int8 scales come from all that a call holds."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from tokenizers import Tokenizer

from fewfed.common.backends.onnx.check import check_graph
from fewfed.common.backends.onnx.prepared import GRAPH, TOKENIZER, open_prepared
from fewfed.common.portable.filling import Tokens

Feeds = dict[str, np.ndarray]


class Session:
    """Threads may share it."""

    def __init__(self, folder: Path, fingerprint: str, threads: int = 1) -> None:
        self.prepared = open_prepared(folder, fingerprint)
        self.manifest = self.prepared.manifest
        self._threads = threads
        check_graph(folder / GRAPH)

    @cached_property
    def _runtime(self) -> onnxruntime.InferenceSession:
        """Started by the first row, once the thread count is known. The files may have changed by then."""
        graph = open_prepared(self.prepared.folder, self.prepared.fingerprint).folder / GRAPH
        return start_runtime(graph, self._threads)

    def use_threads(self, count: int) -> None:
        if count != self._threads:
            self._threads = count
            vars(self).pop("_runtime", None)

    def tokenizer(self) -> SimpleNamespace:
        """A new one for each `Filler`, which changes its settings."""
        backend = Tokenizer.from_file(str(self.prepared.folder / TOKENIZER))
        return SimpleNamespace(backend_tokenizer=backend, **self.manifest.special_tokens)

    def text(self, tokens: Tokens, words: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray | None]:
        """Its features and, under a prompt, the logits of the token ids in `words`."""
        features, *logits = self._runtime.run(None, text_feeds(tokens, words))
        return features[0], logits[0][0] if logits else None

    def image(self, pixels: np.ndarray) -> np.ndarray:
        """The features of [side, side, 3] bytes."""
        return self._runtime.run(None, {"pixels": pixels[None]})[0][0]

    def flops(self, length: int = 0) -> int:
        """Of an image, or of a text with this many tokens."""
        per_row, per_token, per_pair = self.manifest.flops
        return per_row + per_token * length + per_pair * length**2


def text_feeds(tokens: Tokens, words: Sequence[int] = ()) -> Feeds:
    feeds: dict[str, Sequence] = {"ids": [tokens.ids], "positions": range(tokens.length)}
    feeds |= (
        {"types": tokens.types} if tokens.mask_at is None else {"mask_at": [tokens.mask_at], "words": words}
    )
    return {name: np.array(values, np.int64) for name, values in feeds.items()}


def start_runtime(graph: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.enable_mem_pattern = False  # a plan for every length of text gains nothing
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would burn CPU
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was checked
    slower = ["SkipLayerNormFusion"]  # by a seventh of a whole pass
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=slower)
