"""Continuous batching, on the manager's public API. See docs/scheduler.md."""

from kvflow.scheduler.generation import Generation
from kvflow.scheduler.scheduler import Scheduler, SchedulerStats
from kvflow.scheduler.step import Step

__all__ = ["Generation", "Scheduler", "SchedulerStats", "Step"]
