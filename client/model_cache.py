"""A device's registry: it turns a `ModelRef` into an encoder, and keeps it loaded between requests."""

import gc

from fewfed.client.meters.meter import Meter
from fewfed.common.errors import RefusalError
from fewfed.common.models.encoder import Counter, Encoder
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.saved import build_encoder, sentence_encoder
from fewfed.common.models.source import Source
from fewfed.common.protocol.config import ClientConfig

_ROOM = 2  # a device's own level and one that it leads, which is what placing it allows for


class ModelCache:
    """It holds one model, or one member of an ensemble, at a time, at the depths last asked for.

    Devices in one process have a `shared` one, which keeps every depth and member.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self._work, self._shared = Counter(), shared
        self._model: tuple[object, ...] = ()
        self.held: dict[tuple[Source, int | None], Encoder] = {}  # the least recently used first

    def get(
        self, ref: ModelRef, source: Source, setup: ClientConfig, meter: Meter, *, keep: bool = True
    ) -> Encoder:
        """Makes room before the next is in memory too. Unless `keep`, it is built beside what is held."""
        if not keep:
            return self._built(ref, source, setup)
        which = ModelRef.of(setup).at(None) if self._shared else (ref.at(None), source)
        if self._model != (model := (which, ref.deepened, setup.task, setup.tune.at(None))):
            self._model, dropped, self.held = model, bool(self.held), {}
            if dropped:
                gc.collect()  # a torch model refers to itself
        if (encoder := self.held.pop((source, ref.depth), None)) is None:
            if not self._shared and len(self.held) == _ROOM:
                del self.held[next(iter(self.held))]
            with meter.phase("load"):
                encoder = self._built(ref, source, setup)
        self.held[source, ref.depth] = encoder
        if not ref.features_only and setup.layouts is not None and encoder.layout not in setup.layouts:
            raise RefusalError(
                "its version of transformers lays the model's tensors out differently from the server's; "
                'install the same version on both, or set tune.rule = "head"'
            )
        return encoder

    def flops(self) -> int:
        return self._work.flops

    def _built(self, ref: ModelRef, source: Source, setup: ClientConfig) -> Encoder:
        if ref.features_only:
            encoder = sentence_encoder(source, setup.task)
        else:
            tune = setup.tune.deepened() if ref.deepened else setup.tune
            encoder = build_encoder(source, setup.task, tune.at(ref.depth))
        encoder.work = self._work
        return encoder
