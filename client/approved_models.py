"""The pretrained models that a device may load. A request can choose among them, and name no other."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError, RefusalError
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.source import Pretrained, Source, find_model, locate, model_files, weights_id
from fewfed.common.protocol.config import COMMIT, ClientConfig, Needed
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import NETWORKS

log = logging.getLogger(__name__)


class ApprovedModels:
    def __init__(self, settings: DeviceSettings) -> None:
        self._settings, self._find = settings, cache(locate)

    def model_of(self, setup: ClientConfig) -> Source:
        return self.source_of(ModelRef.of(setup), setup)

    def source_of(self, ref: ModelRef, setup: ClientConfig) -> Source:
        """The run's setup has its name, and says how it is read."""
        if ref.features_only:
            return self.find(ref.fingerprint, setup.encoder, setup.encoder_needs, ref.backend)
        return self.find(ref.fingerprint, setup.model, setup.needs, ref.backend)

    def under(self, bundle: Payload) -> Source:
        """The one that a saved model was trained on."""
        pretrained = Pretrained.model_validate(bundle.fields["model"]["pretrained"])
        revision = pretrained.revision if re.fullmatch(COMMIT, pretrained.revision or "") else None
        needs = Needed(revision=revision, reading=pretrained.reading)
        return self.find(pretrained.fingerprint, pretrained.name, needs, pretrained.backend)

    def find(self, fingerprint: str, name: str | None, needs: Needed | None, backend: str) -> Source:
        """It is read as the request says, since a copy in a kit's folder has lost its name."""
        settings, similar = self._settings, False
        for copy in self._copies(fingerprint, name, needs.revision if needs else None):
            if source := copy.as_recorded(fingerprint, needs.reading if needs else copy.reading, backend):
                return _loadable(source)
            similar |= weights_id(copy.fingerprint) == weights_id(fingerprint)
        if similar:
            raise RefusalError(
                "its pretrained model's tokenizer, processor or pooling files differ from the server's; "
                "install the same ones, or give it a new kit"
            )
        if settings.approved and name not in settings.approved:
            raise RefusalError(f"its owner has not approved this {name}; give it a new kit with --model")
        raise RefusalError("its pretrained model differs from the server's; install the same one")

    def _copies(self, fingerprint: str, name: str | None, revision: str | None) -> Iterator[Source]:
        """Those that it may use. One on the Hub is fetched last, and only when a request names it."""
        settings = self._settings
        own = [source for source in (settings.model, settings.encoder) if source]
        yield from own
        if fingerprint in NETWORKS and not settings.own:  # our own code, with no weights to trust
            yield find_model(fingerprint)
        try:
            yield from (self._find(each) for each in settings.approved if Path(each).is_absolute())
            allowed = [*settings.approved, *(source.name for source in own)]
            if name and name in allowed and not Path(name).is_absolute():
                try:
                    yield self._find(name, revision)
                except InputError:  # with no network, a cached revision may hold the same files
                    yield self._find(name)
        except InputError as error:
            log.warning("%s", error)
            raise RefusalError("it cannot load a model that its owner approved; its log says why") from None


def _loadable(source: Source) -> Source:
    pickled = source.backend == "torch" and any(file.suffix == ".bin" for file in model_files(source))
    if pickled and tuple(map(int, version("torch").split(".")[:2])) < (2, 6):
        raise RefusalError(
            "its torch is too old to load .bin weights safely; save the model again with save_pretrained, "
            "which writes safetensors, and use that folder"
        )
    return source
