"""Our payloads as the content of Flower's messages."""

from flwr.app import Array, ArrayRecord, RecordDict

MESSAGE_TYPE = "train"


def wrap(payload: bytes) -> RecordDict:
    """One array, since Flower makes a request for each."""
    array = Array(dtype="uint8", shape=(len(payload),), stype="fewfed.packet", data=payload)
    return RecordDict({"fewfed": ArrayRecord({"packet": array})})


def unwrap(content: RecordDict) -> bytes:
    """Empties `content`. Flower's records refer to themselves, and would hold the bytes until collected."""
    return content.array_records["fewfed"].pop("packet").data
