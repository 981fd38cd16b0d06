"""How a request, or the server's state, says which model it means."""

from pydantic import BaseModel

from fewfed.common.protocol.config import ClientConfig


class ModelRef(BaseModel, frozen=True, extra="forbid"):
    """It names no file. Each side resolves it among the models that it may load."""

    fingerprint: str
    depth: int | None = None  # its lowest layers alone, as a level has them
    backend: str = "torch"
    features_only: bool = False  # frozen and with no prompt, whatever the run tunes

    @classmethod
    def of(cls, setup: ClientConfig) -> "ModelRef":
        """The run's model, at its deepest."""
        return cls(fingerprint=setup.fingerprint, depth=setup.tune.depth)

    @classmethod
    def of_filter(cls, setup: ClientConfig) -> "ModelRef | None":
        """That of `keep.encoder`."""
        return cls(fingerprint=setup.keep.encoder, features_only=True) if setup.keep.encoder else None

    def at(self, depth: int | None) -> "ModelRef":
        return self.model_copy(update={"depth": depth})
