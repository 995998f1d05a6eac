"""Berth decides where Kubernetes pods run.

The names here are the public Python API; every other module may change. They are imported on first use, so that a
command which needs no engine starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from berth.engine.matching import PodSelector
    from berth.engine.plugin import Event, Finding, Plugin, PluginArgs, Refusal, Rejection, Trigger
    from berth.errors import BerthError, InputError
    from berth.whatif.explain import Explanation, explain
    from berth.whatif.plan import Plan, plan
    from berth.whatif.simulation import Simulation, load

__all__ = [
    "BerthError",
    "Event",
    "Explanation",
    "Finding",
    "InputError",
    "Plan",
    "Plugin",
    "PluginArgs",
    "PodSelector",
    "Refusal",
    "Rejection",
    "Simulation",
    "Trigger",
    "explain",
    "load",
    "plan",
]

_HOMES = ("errors", "engine.matching", "engine.plugin", "whatif.simulation", "whatif.explain", "whatif.plan")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'berth' has no attribute {name!r}")
    modules = (import_module(f"berth.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
