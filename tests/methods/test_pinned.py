import json

import pytest
from pins import CASES, PINS, measured


@pytest.mark.parametrize("case", CASES)
def test_losses_and_predictions_are_as_pinned(case, tmp_path):
    pinned, now = json.loads(PINS.read_text())[case], measured(case, tmp_path)
    assert now == {key: pytest.approx(values, abs=2e-3) for key, values in pinned.items()}
