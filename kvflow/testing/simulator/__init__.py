"""The real manager and scheduler in virtual time, under random models, loads and faults."""

from kvflow.testing.simulator.run import Simulation, SimulationError, simulate

__all__ = ["Simulation", "SimulationError", "simulate"]
