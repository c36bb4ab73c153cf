"""The errors that blame a simulator."""

from rlhub.errors import SimulatorError


class SimulatorFailedError(SimulatorError):
    """The simulator is at fault, and not the way in which it was asked for."""


class SimulatorMissingError(SimulatorFailedError):
    """A package that the simulator needs is not installed, or cannot be imported."""
