"""How a request, or the server's state, says which model it means."""

from pydantic import BaseModel

from fewfed.common.protocol.config import ClientConfig, Needed


class ModelRef(BaseModel, frozen=True, extra="forbid"):
    """It names no file. Each side resolves it among the models that it may load."""

    fingerprint: str
    depth: int | None = None  # its lowest layers alone, as a level has them
    backend: str = "torch"
    features_only: bool = False  # frozen and with no prompt, whatever the run tunes
    deepened: bool = False  # with `tune.most_layers` tuned

    @classmethod
    def of(cls, setup: ClientConfig) -> "ModelRef":
        """The run's model, at its deepest."""
        return cls(fingerprint=setup.fingerprint, depth=setup.tune.depth, backend=_backend(setup.needs))

    @classmethod
    def of_filter(cls, setup: ClientConfig) -> "ModelRef | None":
        """That of `keep.encoder`."""
        fingerprint, backend = setup.keep.encoder, _backend(setup.encoder_needs)
        return cls(fingerprint=fingerprint, backend=backend, features_only=True) if fingerprint else None

    def at(self, depth: int | None) -> "ModelRef":
        return self.model_copy(update={"depth": depth})

    def deeper(self) -> "ModelRef":
        return self.model_copy(update={"deepened": True})


def _backend(needs: Needed | None) -> str:
    return needs.backend if needs else "torch"
