"""Inputs on which a graph is compared with its model. The texts are model-written."""

import numpy as np
from PIL import Image, ImageDraw

TEXTS = [
    "Shares of the carmaker fell 4.2% on Tuesday after it cut its forecast for the year, blaming a shortage "
    "of batteries and weak demand in Europe.",
    "The visitors scored twice in the last ten minutes to win 3-2, and go top of the league.",
    "Ministers from both countries will meet again next week. Talks on the border broke down in March, "
    "and neither side expects a quick deal, officials said.",
    "Astronomers have found water vapour around a planet twice the size of Earth.",
    "a slow, clumsy film that wastes a very good cast",
    "I loved it! Warm, funny and over far too soon.",
    "We waited an hour for a table and the soup was cold. The waiter apologised and took it off the bill, "
    "which was kind, but the pear tart was the one good thing we ate. I doubt that we will be back.",
    "how do i reset my password",
    "Set an alarm for 6:30 tomorrow",
    "Why does my cat sleep all day? She is only three, and eats well.",
    "My card was charged twice for order #48213. Please refund $59.99.",
    "ERROR 2031-04-07 12:44:09 pump-3: pressure above limit (7.9 bar), valve closed",
    "The patient reports a dry cough and a mild fever for five days, with no chest pain.",
    "The tenant shall give sixty days' notice in writing before leaving the premises.",
    "Whisk the eggs with the sugar, fold in the flour, and bake until golden.",
    "lol that was sooo bad :) see u at 8",
    "Red and blue make purple, and a fox is an animal.",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "El paquete llegó roto y nadie contesta al teléfono.",
    "Thanks",
]
_PICTURES, _SHAPES = 8, 12


def pictures(side: int) -> np.ndarray:
    """[count, side, side, 3] bytes: shapes on a smooth ground, with some grain."""
    random, made = np.random.default_rng(0), []
    for at in range(_PICTURES):
        ground = Image.fromarray(random.integers(256, size=(2 + at, 2 + at, 3), dtype=np.uint8))
        draw = ImageDraw.Draw(picture := ground.resize((side, side)))
        for _ in range(_SHAPES):
            box = np.sort(random.integers(side, size=(2, 2)), axis=0).ravel().tolist()
            shape = (draw.ellipse, draw.rectangle, draw.line)[random.integers(at % 3 + 1)]
            shape(box, fill=tuple(random.integers(256, size=3).tolist()))
        made.append(np.asarray(picture) + random.integers(-at, at + 1, size=(side, side, 3)))
    return np.stack(made).clip(0, 255).astype(np.uint8)
