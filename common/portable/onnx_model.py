"""An exported graph: `Model(folder).predict(rows)`. It needs onnxruntime, numpy and, for text, tokenizers."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .exported import Exported, Feeds, Preprocessor, read_settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import; else its wheels report to Microsoft

import onnxruntime  # type: ignore[import-untyped]

GRAPH, TOKENIZER, ARRAYS = "model.onnx", "tokenizer.json", "preprocessing.npz"


class Model(Exported):
    def __init__(self, folder: str | Path, threads: int = 0) -> None:
        """By default it takes a thread for each core."""
        super().__init__(folder)
        self.preprocessors = [_preprocessor(each) for each in self.folders]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        slower = ["SkipLayerNormFusion"]  # it also rounds otherwise than in training
        self._session = onnxruntime.InferenceSession(
            Path(folder, GRAPH), options, ["CPUExecutionProvider"], disabled_optimizers=slower
        )

    def outputs(self, feeds: Sequence[Feeds]) -> tuple[np.ndarray, bool | None]:
        given = {input_name(at, name): own[name] for at, own in enumerate(feeds) for name in own}
        wanted = {each.name: given[each.name] for each in self._session.get_inputs()}
        names = [each.name for each in self._session.get_outputs()]
        found = dict(zip(names, self._session.run(names, wanted), strict=True))
        return found["logits"][0], bool(found["unfamiliar"].item()) if "unfamiliar" in found else None


def input_name(member: int, name: str) -> str:
    return f"member{member}.{name}" if member else name


def _preprocessor(folder: Path) -> Preprocessor:
    settings, tokenizer = read_settings(folder), None
    if settings["kind"] == "text":
        import tokenizers

        if not (version := tokenizers.__version__).startswith("0."):  # later ones give no offsets
            raise ImportError(f'This model cannot use tokenizers {version}. Run: pip install "tokenizers<1"')
        backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        tokenizer = SimpleNamespace(backend_tokenizer=backend, **settings["special_tokens"])
    arrays = dict(np.load(folder / ARRAYS)) if settings["kind"] == "numbers" else {}
    return Preprocessor(settings, arrays, tokenizer)
