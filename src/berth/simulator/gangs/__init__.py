"""Decides a gang in one step: all of its minimum get a node, or none does. Nothing here changes the engine for good."""

from berth.simulator.gangs.decision import (
    PLUGIN,
    SEARCH_LIMIT,
    GangDecision,
    decide_gang,
    nodes_to_reserve,
    refusal,
    sparing_gangs,
)
from berth.simulator.gangs.min_resources import hold_min_resources
from berth.simulator.gangs.state import GangState, gang_state

__all__ = [
    "PLUGIN",
    "SEARCH_LIMIT",
    "GangDecision",
    "GangState",
    "decide_gang",
    "gang_state",
    "hold_min_resources",
    "nodes_to_reserve",
    "refusal",
    "sparing_gangs",
]
