"""The real protocol core in virtual time, on modelled networks."""

from pulsecast.sim.loading import load_scenario
from pulsecast.sim.report import html_report
from pulsecast.sim.results import Result, simulate
from pulsecast.sim.run_log import CheckFailedError
from pulsecast.sim.scenario import ScenarioError

__all__ = [
    "CheckFailedError",
    "Result",
    "ScenarioError",
    "html_report",
    "load_scenario",
    "simulate",
]
