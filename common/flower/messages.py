"""Our payloads as the content of Flower's messages."""

from flwr.app import Array, ArrayRecord, Error, RecordDict
from flwr.common.constant import ErrorCode

MESSAGE_TYPE = "train"
_CAUSES = {
    ErrorCode.MESSAGE_UNAVAILABLE: "no reply in time",  # a request expires at its deadline
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: "no reply in time",
    ErrorCode.NODE_UNAVAILABLE: "it went offline",
}


def wrap(payload: bytes) -> RecordDict:
    """One array, since Flower makes a request for each."""
    array = Array(dtype="uint8", shape=(len(payload),), stype="fewfed.packet", data=payload)
    return RecordDict({"fewfed": ArrayRecord({"packet": array})})


def unwrap(content: RecordDict) -> bytes:
    """Empties `content`. Flower's records refer to themselves, and would hold the bytes until collected."""
    return content.array_records["fewfed"].pop("packet").data


def cause_of(error: Error) -> str:
    return _CAUSES.get(error.code) or f"Flower reported error {error.code}: {(error.reason or '')[:200]}"
