"""In an exported folder, `python -m classifier` turns plain CSV on standard input into JSON Lines."""

import csv
import json
import sys
from pathlib import Path

from .model import Model

if __name__ == "__main__":
    for answer in Model(Path(__file__).parent.parent).predict(csv.DictReader(sys.stdin)):
        print(json.dumps(answer))
