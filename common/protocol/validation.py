"""Scores on the gold labels that training leaves out."""

from typing import Literal

from fewfed.common.protocol.message import NotNegative, Number, Reply, Request, Rows


class ScoreSums(Reply):
    count: Rows = 0
    sum: Number = 0
    squares: NotNegative = 0


class Score(Request[ScoreSums]):
    verb, reply = "score", ScoreSums

    measure: Literal["probability", "gain"]  # of the true class; or on the teacher's Brier score
