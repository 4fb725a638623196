import pytest

from kvflow.devices.device import Route
from kvflow.testing import ControlledDevice


class StandinControl:
    """The stand-in driver, behind the controls of a ControlledDevice."""

    def __init__(self, driver):
        self.driver = driver
        self.stream = driver.stream()
        self.options = {"device": "cuda:0", "stream": self.stream}

    def hold(self, kind):
        if kind == "fence":
            self.stream.hold()
        else:
            self.driver.hold_copies(Route[kind.upper()])

    def release(self):
        self.driver.release_everything()

    def fail_next(self, kind, after=0):
        self.driver.fail_copies()


@pytest.fixture(params=["cpu", "standin"])
def control(request):
    """A device whose copies and forward passes can be held back and failed."""
    if request.param == "standin":
        return StandinControl(request.getfixturevalue("driver"))
    device = ControlledDevice()
    device.options = {"device": device}
    return device
