"""Asks the API server what admission does to each manifest's pods, by a create that stores nothing."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from berth.base.blocking import run_blocking
from berth.base.errors import InputError
from berth.controlplane.changes import Apply
from berth.controlplane.examples import Examples
from berth.controlplane.injection import Injection, difference
from berth.controlplane.state import owner_of
from berth.controlplane.webhooks import DryRun
from berth.kube.client import Client
from berth.kube.errors import ApiError
from berth.kube.kubeconfig import Connection
from berth.manifests import overlay
from berth.manifests.decoding import plain
from berth.manifests.inventory import Inventory, Manifest
from berth.manifests.scenario import Scenario
from berth.model.codec import convert
from berth.model.configuration import ServiceAccount
from berth.model.diagnostics import Code
from berth.model.pod import Pod, PodTemplate
from berth.model.policy import Namespace
from berth.model.workloads import CronJob, StatefulSet, Workload, WorkloadRef
from berth.whatif.cluster_options import ClusterOptions

_AT_ONCE = 8
_SURE_REFUSALS = ("violates PodSecurity", "denied the request", "denied request")
"""Other errors may end with the change, which can create a PriorityClass or free some quota."""


@dataclass(frozen=True, slots=True)
class _Request:
    name: WorkloadRef
    pod: dict[str, Any]
    is_new: bool


def ask_api_server(scenario: Scenario, inventory: Inventory, cluster: ClusterOptions) -> Scenario:
    """Return the scenario with the server's answers. A pod that it cannot judge yet is left to the running pods."""
    if not inventory.is_live:
        raise InputError("it needs a live cluster, but the files hold the cluster's Nodes", field="--server-dry-run")
    connection = cluster.find()
    manifests = {
        WorkloadRef.of(manifest.obj): manifest
        for manifest in (*overlay.distinct(inventory, scenario.namespace, []), *scenario.stand_ins)
    }
    webhooks, findings = scenario.webhooks, []
    assert webhooks
    requests = list(_requests(scenario, manifests))
    relabelled = _relabelled_namespaces(scenario)
    for request, answer in zip(requests, run_blocking(_send(connection, requests)), strict=True):
        name, problem = request.name, str(answer) if isinstance(answer, ApiError) else ""
        if 'cannot create resource "pods"' in problem:
            raise InputError(f"it needs permission to create pods: {problem}", field="--server-dry-run")
        if name.namespace in relabelled:
            problem = "the change creates its namespace, or changes the labels or annotations of it"
        elif isinstance(answer, Pod):
            webhooks.dry_runs[name] = DryRun(request.is_new, _added(webhooks.examples, request, answer))
            continue
        elif any(words in problem for words in _SURE_REFUSALS):
            webhooks.dry_runs[name] = DryRun(request.is_new, refusal=problem.rpartition(" is forbidden: ")[2])
            continue
        findings.append(
            Code.DRY_RUN_FAILED.finding(
                f"a dry run cannot show what admission adds, so Berth goes by the running pods: {problem}",
                at=scenario.places.get(name, ""),
                about=scenario.top_owner(name),
            )
        )
    return replace(scenario, diagnostics=(*scenario.diagnostics, *findings))


def _requests(scenario: Scenario, manifests: Mapping[WorkloadRef, Manifest]) -> Iterator[_Request]:
    for step in (step for phase in scenario.phases for step in phase.steps if isinstance(step, Apply)):
        obj, name = step.obj, WorkloadRef.of(step.obj)
        manifest = manifests.get(name) or manifests.get(owner_of(obj) or name)
        if not (manifest and manifest.template and isinstance(obj, Pod | Workload)) or isinstance(obj, CronJob):
            continue
        template = plain(manifest.template, manifest.file)
        written, spec = template.get("metadata") or {}, template["spec"]
        metadata = {key: written.get(key) for key in ("labels", "annotations")}
        if isinstance(obj, StatefulSet):
            claims = [claim.metadata.name for claim in obj.spec.volume_claim_templates]
            others = [volume for volume in spec.get("volumes") or () if volume and volume.get("name") not in claims]
            spec["volumes"] = [
                {"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims
            ] + others
        account = WorkloadRef("ServiceAccount", obj.namespace, str(spec.get("serviceAccountName")))
        if account in manifests and account.key not in scenario.cluster.state.of(ServiceAccount):
            spec |= {"serviceAccountName": "default", "serviceAccount": "default"}  # The change has yet to create it.
        metadata |= {"generateName": f"{obj.name}-", "namespace": obj.namespace}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        yield _Request(name, pod, bool(step.revision) or isinstance(obj, Pod))


async def _send(connection: Connection, requests: list[_Request]) -> list[Pod | ApiError]:
    async def create(request: _Request) -> Pod | ApiError:
        try:
            return await client.create(Pod, request.pod, dry_run=True)
        except ApiError as error:
            return error

    async with Client(connection, concurrency=_AT_ONCE) as client:
        return await asyncio.gather(*map(create, requests))


def _added(examples: Examples, request: _Request, answer: Pod) -> Injection:
    template = convert(request.pod, PodTemplate)
    expected = examples.admitted(Pod(template.metadata, template.spec))
    injection = difference(template.spec, expected.spec if expected else template.spec, answer, is_fresh=True)
    return replace(injection, labels=dict(answer.metadata.labels.items() - template.metadata.labels.items()))


def _relabelled_namespaces(scenario: Scenario) -> set[str]:
    """Return the namespaces that the change makes different from the ones that a dry run meets."""
    live = scenario.cluster.state.of(Namespace)
    return {
        obj.name
        for obj in scenario.objects_after
        if isinstance(obj, Namespace) and not (obj.name in live and obj.metadata.uid and _same(obj, live[obj.name]))
    }


def _same(one: Namespace, other: Namespace) -> bool:
    return (one.metadata.labels, one.metadata.annotations) == (other.metadata.labels, other.metadata.annotations)
