import pytest

import unitjax
from tests.tones import MIMI


@pytest.fixture(scope="session")
def talker(tone_calls):
    return unitjax.Talker(unitjax.load(tone_calls / "dialogue"), tone_calls / "voice", encoder=MIMI)
