"""The hold on the `minResources` of a gang whose driver has started. Nodes have one cpu, and so has each pod."""

import pytest

from berth.model.codec import convert
from berth.model.gangs import REQUIRED_TOPOLOGY, VolcanoPodGroup
from berth.simulator import Simulator
from tests.engine.engines import engine_with
from tests.support.gangs import RACK, VOLCANO, in_group, pod_group, racks
from tests.support.objects import pod, typed


def member(gang, name="driver", **spec):
    return typed(in_group(pod(f"{gang}-{name}", cpu=1, **spec), VOLCANO, gang))


def simulator_with(nodes, *, required="", **cpu_by_gang):
    simulator = Simulator(engine_with(*nodes))
    for gang, cpu in cpu_by_gang.items():
        group = pod_group(VOLCANO, gang, minMember=1, minResources={"cpu": cpu})
        group["metadata"]["annotations"] = {REQUIRED_TOPOLOGY: required}
        simulator.add(convert(group, VolcanoPodGroup))
    return simulator


def test_a_second_driver_waits_for_what_the_first_has_yet_to_use():
    simulator = simulator_with(racks(a=5), x=3, y=3)
    [waiting] = simulator.schedule([member("x"), member("y")]).unschedulable
    assert simulator.failure(waiting).message == (
        "gang default/y: its minResources ask for 3 cpu, and 4 is free, of which 2 is held for gangs that are starting."
    )


CASES = {
    "enough for both": (racks(a=6), {}, 0),
    "a higher priority": (racks(a=5), {}, 1),
    "a rack each": (racks(a=4, b=4), {"required": RACK}, 0),
}


@pytest.mark.parametrize(("nodes", "options", "priority"), CASES.values(), ids=list(CASES))
def test_a_second_driver_starts(nodes, options, priority):
    simulator = simulator_with(nodes, x=3, y=3, **options)
    first, second = (simulator.schedule([driver]).nodes for driver in (member("x"), member("y", priority=priority)))
    assert first and second
    if options:
        assert first["default/x-driver"][0] != second["default/y-driver"][0]


def test_the_hold_shrinks_as_executors_come_and_ends_with_the_driver():
    simulator = simulator_with(racks(a=6), x=3, y=3, z=6)
    first = [member("x"), member("x", "executor")]
    for one in first:
        simulator.schedule([one])
    with simulator.trial():
        assert simulator.schedule([member("y")]).nodes
    for one in first:
        simulator.remove(one)
    assert simulator.schedule([member("z")]).nodes
