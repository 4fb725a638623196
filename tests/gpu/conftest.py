import contextlib

import pytest
from cards import card_for


@pytest.fixture
def card(device_name, request):
    with contextlib.closing(card_for(device_name, request)) as card:
        yield card
