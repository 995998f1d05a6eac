import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.nodegroups.totals import Total, exceeds, threshold_delta
from tests.nodegroups.builders import group

GI = 2**30
NODE = Total(1, 4000, 16 * GI)
GROUP = group()


def capacity(count):
    return Total(count, count * NODE.cpu, count * NODE.memory)


@pytest.mark.parametrize(
    ("count", "cpu", "memory", "delta"),
    [
        (10, 34000, 0, 3),
        (10, 20000, 144 * GI, 3),
        (4, 22400, 0, 4),
        (5, 14000, 0, 0),
        (6, 19600, 0, 1),  # In doubles this comes to 2.
        (10, 12000, 0, -2),
        (6, 1200, 0, -5),
        (0, 30000, 0, 11),
        (10, 16000, 0, 0),
        (10, 4000, 0, -2),
    ],
)
def test_the_worked_numbers(count, cpu, memory, delta):
    assert threshold_delta(GROUP, Total(1, cpu, memory), capacity(count), NODE) == delta


def test_from_zero_with_no_node_size_one_node_is_asked_for():
    assert threshold_delta(GROUP, Total(1, 30000), capacity(0), None) == 1


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 50), st.integers(0, 10**6), st.integers(0, 2**42))
def test_growth_is_the_least_that_meets_the_threshold(count, cpu, memory):
    requested = Total(1, cpu, memory)
    delta = threshold_delta(GROUP, requested, capacity(count), NODE)
    assert not exceeds(requested, capacity(count + max(delta, 0)), 70)
    assert delta <= 0 or exceeds(requested, capacity(count + delta - 1), 70)
