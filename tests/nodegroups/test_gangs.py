"""A scan with pending gangs. Nodes have 4 cpus, and each member takes a whole node."""

from berth.model.codec import convert
from berth.model.gangs import VolcanoPodGroup
from berth.model.labels import ZONE
from tests.nodegroups.builders import SIZE, cloud, decision, group, node, nodes, pod, scan
from tests.support.gangs import RACK, VOLCANO, in_group, members, pod_group

EXACT = {"scale_up_threshold_percent": 100}


def gang(count, size=None, **options):
    return members("g", count, size, cpu=4, **options)


def in_rack(name, most):
    return group(name, max_nodes=most, template=SIZE | {"labels": {RACK: name}}, **EXACT)


def added(decisions):
    return {name: each.add for name, each in decisions.items() if each.add}


def test_nodes_are_added_for_the_whole_gang_or_for_none():
    selector = {"nodeSelector": {"pool": "a"}}
    assert added(scan([in_rack("a", 4)], gang(4, **selector))[0]) == {"a": 4}
    decisions, estimate = scan([in_rack("a", 3)], gang(4, **selector), pod("single", "a", cpu=4))
    assert added(decisions) == {"a": 1}
    assert estimate.unschedulable["default/g-0"] == (
        "no node is added for gang default/g: even with new nodes, only 3 of 4 fit"
    )


def test_no_node_is_added_until_every_member_exists():
    decisions, estimate = scan([in_rack("a", 9)], gang(3, 4, nodeSelector={"pool": "a"}))
    assert added(decisions) == {} and "3 of 4 exist" in estimate.unschedulable["default/g-0"]


def test_members_beyond_the_minimum_get_what_the_limit_leaves():
    assert added(scan([in_rack("a", 3)], gang(5, 2))[0]) == {"a": 3}


def test_a_required_topology_grows_one_domain():
    groups = [in_rack("a", 3), in_rack("b", 4)]
    assert added(scan(groups, gang(4, required=RACK))[0]) == {"b": 4}
    assert added(scan(groups, gang(5, required=RACK))[0]) == {}
    assert added(scan(groups, gang(4, preferred=RACK))[0]) == {"b": 4}
    assert sum(added(scan(groups, gang(5, preferred=RACK))[0]).values()) == 5


def test_the_domain_that_needs_the_fewest_new_nodes_grows():
    present = nodes(2, "b", labels={RACK: "b"})
    assert added(scan([in_rack("a", 9), in_rack("b", 9)], present, gang(3, required=RACK))[0]) == {"b": 1}


def test_a_group_that_spans_zones_cannot_be_aimed_at_one():
    present = [node("x", zone="one"), node("y", zone="two")]
    decisions, estimate = scan([group(**EXACT)], present, gang(3, required=ZONE))
    assert added(decisions) == {}
    assert estimate.unschedulable["default/g-0"].endswith("all its nodes have one value, which rules out batch")


def test_the_first_nodes_stay_while_the_rest_boot():
    pods = members("g", 4, cpu="100m", resources={"example.com/gpu": "1"})
    ready = nodes(2, resources={"example.com/gpu": "1"})
    made = decision(group(), ready, pods, cloud=cloud(ready, target=4))
    assert (made.add, made.taint, made.due) == (0, (), ())
    assert len(decision(group(max_nodes=3), ready, pods, cloud=cloud(ready)).taint) == 2


def test_min_resources_add_the_nodes_of_pods_that_come_later():
    spark = convert(pod_group(VOLCANO, "g", minMember=1, minResources={"cpu": "12"}), VolcanoPodGroup)
    driver = in_group(pod("driver", "a", cpu=2), VOLCANO, "g")
    assert added(scan([in_rack("a", 9)], spark, driver)[0]) == {"a": 3}
    assert added(scan([in_rack("a", 2)], spark, driver)[0]) == {}


def test_no_node_is_added_for_a_driver_whose_executors_would_get_no_gpu():
    resources = {"cpu": "8", "example.com/gpu": "1"}
    spark = convert(pod_group(VOLCANO, "g", minMember=1, minResources=resources), VolcanoPodGroup)
    decisions, estimate = scan([in_rack("a", 9)], spark, in_group(pod("driver", "a", cpu=2), VOLCANO, "g"))
    assert added(decisions) == {} and "cannot meet its minResources" in estimate.unschedulable["default/driver"]


def test_what_is_held_for_one_driver_is_added_once_for_the_others():
    sparks = [
        convert(pod_group(VOLCANO, name, minMember=1, minResources={"cpu": 8}), VolcanoPodGroup) for name in "xyz"
    ]
    drivers = [in_group(pod(name, "a", cpu=4), VOLCANO, name) for name in "xyz"]
    assert added(scan([in_rack("a", 9)], nodes(2, "a"), *sparks, drivers)[0]) == {"a": 4}
