"""The indexes of terms, selectors, volumes and storage capacity give what a plain search gives, as things change."""

import random

import pytest

from berth.engine import Engine
from berth.model.labels import HOSTNAME, ZONE
from berth.model.volumes import PersistentVolume
from tests.engine.engines import claim, local_volume, mounting, named, storage_class
from tests.support.objects import anti_affinity, node, pod, typed

NODES = [f"n{number}" for number in range(6)]


def some_labels(dice):
    return {key: dice.choice("abc") for key in ("run", "app") if dice.random() < 0.7}


def some_selector(dice):
    def expression():
        operator = dice.choice(["In", "NotIn", "NotIn", "Exists", "Exists", "DoesNotExist"])
        values = dice.sample("abc", dice.randint(1, 2)) if "In" in operator else []
        return {"key": dice.choice(["run", "app"]), "operator": operator, "values": values}

    return {"matchExpressions": [expression() for _ in range(dice.randrange(4))]}


def pod_with_terms(dice, name, **fields):
    def term():
        scope = dice.choice([{}, {}, {"namespaces": ["x", "y"]}, {"namespaceSelector": {"matchLabels": {"env": "a"}}}])
        return {"labelSelector": some_selector(dice), "topologyKey": HOSTNAME, **scope}

    terms = anti_affinity(*(term() for _ in range(dice.choice([0, 1, 1, 2]))))
    return typed(pod(name, namespace=dice.choice("xy"), labels=some_labels(dice), affinity=terms, **fields))


def objects_to(one, other, environments):
    return any(
        term.label_selector.matches(other.metadata.labels)
        and (
            environments[other.namespace] == "a"
            if term.namespace_selector
            else other.namespace in (term.namespaces or [one.namespace])
        )
        for term in one.spec.affinity.pod_anti_affinity.required
    )


@pytest.mark.parametrize("seed", range(10))
def test_anti_affinity_with_any_operators(seed):
    dice, engine, environments = random.Random(seed), Engine(), {}
    engine.load(typed(node(name)) for name in NODES)
    for step in range(60):
        for name in "xy" if step % 15 == 0 else "":
            environments[name] = dice.choice("ab")
            engine.upsert(typed(named("Namespace", name, labels={"env": environments[name]})))
        placed = pod_with_terms(dice, f"p{dice.randrange(5)}", nodeName=dice.choice(NODES))
        engine.remove(placed) if dice.random() < 0.3 else engine.upsert(placed)
        probe = pod_with_terms(dice, "probe")
        for verdict in engine.cycle(probe).verdicts():
            blockers = {
                other.key
                for other in engine.pods_on(verdict.name)
                if objects_to(probe, other, environments) or objects_to(other, probe, environments)
            }
            assert verdict.feasible == (not blockers)
            assert {objection.finding.culprit for objection in verdict.objections} <= blockers
    for placed in list(engine.pods()):
        engine.remove(placed)
    assert engine.cluster.pod_index.entries == 0


def some_volume(dice):
    document = local_volume(f"v{dice.randrange(14)}", dice.choice(NODES), dice.choice(["1Gi", "2Gi", "3Gi"]))
    document["metadata"]["labels"] = some_labels(dice)
    document["spec"]["accessModes"] = dice.choice([["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"]])
    terms = document["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    if dice.random() < 0.4:
        terms.append({"matchExpressions": [{"key": ZONE, "operator": dice.choice(["In", "NotIn"]), "values": ["a"]}]})
    if dice.random() < 0.15:
        document["spec"]["claimRef"] = {"namespace": "default", "name": "other"}
    return document


def smallest_volumes(engine, target, claims, reserved):
    chosen = {}
    for wanted in sorted(claims, key=lambda each: each.spec.resources.requests["storage"]):
        suitable = [
            (volume.spec.capacity["storage"], volume.name)
            for volume in engine.all(PersistentVolume)
            if volume.name not in (*reserved, *chosen.values())
            and not volume.spec.claim_ref
            and volume.spec.capacity["storage"] >= wanted.spec.resources.requests["storage"]
            and set(wanted.spec.access_modes) <= set(volume.spec.access_modes)
            and (wanted.spec.selector is None or wanted.spec.selector.matches(volume.metadata.labels))
            and volume.spec.node_affinity.required.matches(target.name, target.metadata.labels)
        ]
        if not suitable:
            return {}
        chosen[wanted.key] = min(suitable)[1]
    return chosen


@pytest.mark.parametrize("seed", range(6))
def test_each_claim_gets_the_smallest_free_volume(seed):
    dice, engine, reserved = random.Random(seed), Engine(), {}
    engine.load(map(typed, [storage_class(), *map(node, NODES), *(some_volume(dice) for _ in range(20))]))
    for step in range(30):
        changed = typed(dice.choice([some_volume(dice), node(dice.choice(NODES), zone=dice.choice("ab"))]))
        engine.remove(changed) if dice.random() < 0.2 else engine.upsert(changed)
        claims = [
            typed(claim(f"c{step}-{n}", dice.choice(["1Gi", "2Gi"]), **dice.choice(fields)))
            for n in range(dice.randint(1, 3))
            for fields in [({}, {}, {"accessModes": ["ReadWriteMany"]}, {"selector": some_selector(dice)})]
        ]
        engine.load(claims)
        probe = typed(pod(f"p{step}", volumes=mounting(*(each.name for each in claims))))
        taken = [volume for bindings in reserved.values() for _, volume in bindings]
        for target in engine.nodes():
            got = engine.decide(probe, among=[target.name]).bindings
            assert dict(got) == smallest_volumes(engine, target, claims, taken)
        reserved[probe.key] = engine.place(probe).bindings
        if len(reserved) > 3 and (oldest := next(iter(reserved))) and reserved.pop(oldest):
            engine.remove(engine.pod(oldest))


def some_use_of_disks(dice):
    name, on = dice.choice("abcde"), dice.choice(NODES[:3])
    driver = {"name": "disks", "nodeID": on, "allocatable": {"count": dice.randint(1, 3)}}
    attachment = {"attacher": "disks", "nodeName": on, "source": {"persistentVolumeName": dice.choice("abcde")}}
    user = pod(f"p{dice.randrange(6)}", nodeName=on, volumes=mounting(*dice.sample("abcde", 2)))
    if dice.random() < 0.2:
        user["status"] = {"nominatedNodeName": user["spec"].pop("nodeName")}
    choices = [
        user,
        user,
        node(on),
        claim(name, volumeName=dice.choice([name, ""])),
        named("PersistentVolume", name, spec={"csi": {"driver": "disks", "volumeHandle": dice.choice("abc")}}),
        named("CSINode", on, spec={"drivers": [driver]}),
        named("VolumeAttachment", name, spec=attachment),
    ]
    return typed(dice.choice(choices))


def test_attach_limits_follow_pods_claims_and_attachments():
    dice, engine, present, over = random.Random(0), Engine(), {}, 0
    base = [typed(storage_class(provisioner="disks")), typed(claim("new"))]
    engine.load(base)
    for _ in range(250):
        obj = some_use_of_disks(dice)
        if dice.random() < 0.15:
            engine.remove(obj)
            present.pop((type(obj), obj.key), None)
        else:
            engine.upsert(obj)
            present[type(obj), obj.key] = obj
        fresh = Engine()
        fresh.load([*base, *present.values()])
        probe = typed(pod("probe", priority=dice.randrange(2), volumes=mounting("new", dice.choice("abcde"))))
        verdicts = engine.cycle(probe).verdicts()
        assert (verdicts, engine.decide(probe)) == (fresh.cycle(probe).verdicts(), fresh.decide(probe))
        over += any("node(s) exceed max volume count" in verdict.reasons for verdict in verdicts)
    assert over > 20


def test_pods_that_share_an_unbound_claim_need_one_attachment():
    volume = local_volume("free", "n0")
    volume["spec"]["csi"] = {"driver": "disks", "volumeHandle": "free"}
    limits = named("CSINode", "n0", spec={"drivers": [{"name": "disks", "nodeID": "n0", "allocatable": {"count": 1}}]})
    engine = Engine()
    engine.load(map(typed, (node("n0"), limits, storage_class(provisioner="disks"), volume, claim("a"), claim("b"))))
    pods = [typed(pod(f"p{number}", volumes=mounting(name))) for number, name in enumerate("aaab")]
    assert [engine.place(user).node for user in pods] == ["n0", "n0", "n0", None]


def test_an_unbound_claim_of_a_class_with_no_provisioner_counts_against_no_limit():
    volume = local_volume("free", "n0")
    volume["spec"]["csi"] = {"driver": "disks", "volumeHandle": "free"}
    limits = named("CSINode", "n0", spec={"drivers": [{"name": "disks", "nodeID": "n0", "allocatable": {"count": 0}}]})
    del volume["spec"]["nodeAffinity"]
    engine, local = Engine(), storage_class(provisioner="kubernetes.io/no-provisioner")
    engine.load(map(typed, (node("n0"), node("n1"), limits, local, volume, claim("a"))))
    pods = (pod(name, volumes=mounting("a"), nodeSelector={"kubernetes.io/hostname": name}) for name in ("n1", "n0"))
    assert [engine.place(typed(user)).node for user in pods] == ["n1", "n0"]


def test_storage_capacity_follows_its_objects():
    dice, engine, pools = random.Random(0), Engine(), {}
    driver = named("CSIDriver", "lvm", spec={"storageCapacity": True})
    engine.load(map(typed, [storage_class(provisioner="lvm"), driver, claim("c", "2Gi"), *map(node, NODES)]))
    for _ in range(80):
        name, size = f"pool{dice.randrange(4)}", dice.randint(1, 3)
        where = pools[name][0] if name in pools and dice.random() < 0.7 else dice.choice(NODES)
        fields = {
            "storageClassName": "local",
            "capacity": f"{size}Gi",
            "nodeTopology": {"matchLabels": {HOSTNAME: where}},
        }
        pool = typed(named("CSIStorageCapacity", name, "default", **fields))
        if dice.random() < 0.2:
            engine.remove(pool)
            pools.pop(name, None)
        else:
            engine.upsert(pool)
            pools[name] = where, size
        feasible = engine.cycle(typed(pod("p", volumes=mounting("c")))).feasible_nodes()
        assert set(feasible) == {where for where, size in pools.values() if size >= 2}
