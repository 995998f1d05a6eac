"""Chooses the scheduler's profiles and Lease.

A configuration that was copied from kube-scheduler must not take over kube-scheduler's pods or Lease by accident.
"""

from msgspec.structs import replace

from berth.base.errors import InputError, located
from berth.engine import ProfileConfig, SchedulerConfig
from berth.model.duration import seconds
from berth.model.pod import DEFAULT_SCHEDULER

SCHEDULER_NAME = "berth"
KUBE_SCHEDULER_LEASE = "kube-scheduler"
KUBE_SCHEDULER_LEASE_NAMESPACE = "kube-system"

_HINT = "or pass --replace-kube-scheduler"


def with_profiles(config: SchedulerConfig, *, replacing: bool) -> SchedulerConfig:
    """Fill in the default profiles, and refuse kube-scheduler's own unless Berth is `replacing` it."""
    for position, profile in enumerate(config.profiles):
        if profile.scheduler_name == DEFAULT_SCHEDULER and not replacing:
            problem = f"{DEFAULT_SCHEDULER} is kube-scheduler's; give the profile another name, {_HINT}"
            raise InputError(problem, field=f"profiles[{position}].schedulerName")
    names = (SCHEDULER_NAME, DEFAULT_SCHEDULER) if replacing else (SCHEDULER_NAME,)
    return replace(config, profiles=config.profiles or tuple(map(ProfileConfig, names)))


def with_watched_profiles(config: SchedulerConfig) -> SchedulerConfig:
    """Fill in the profile of the scheduler that shadow mode watches."""
    return replace(config, profiles=config.profiles or (ProfileConfig(DEFAULT_SCHEDULER),))


def lease_options(config: SchedulerConfig, *, replacing: bool) -> dict[str, object]:
    """Return the configuration's `leaderElection` settings, under the names of the flags."""
    election = config.leader_election
    if election.resource_lock not in ("", "leases"):
        raise InputError("must be leases", field="leaderElection.resourceLock")
    options: dict[str, object] = {
        "leader_elect": election.leader_elect,
        "lease_name": election.resource_name or None,
        "lease_namespace": election.resource_namespace or None,
    }
    for option, field, text in (
        ("lease_duration", "leaseDuration", election.lease_duration),
        ("lease_renew_deadline", "renewDeadline", election.renew_deadline),
        ("lease_retry_period", "retryPeriod", election.retry_period),
    ):
        with located(field=f"leaderElection.{field}"):
            if text and (duration := seconds(text)):
                options[option] = duration
    if replacing:
        # Sharing its Lease keeps a kube-scheduler that still runs from acting at the same time.
        options["lease_name"] = election.resource_name or KUBE_SCHEDULER_LEASE
        options["lease_namespace"] = election.resource_namespace or KUBE_SCHEDULER_LEASE_NAMESPACE
    return options


def check_lease(name: str, *, replacing: bool) -> None:
    """Refuse kube-scheduler's Lease unless Berth is `replacing` it."""
    if name == KUBE_SCHEDULER_LEASE and not replacing:
        raise InputError(f"the Lease {name} is kube-scheduler's; choose another with --lease-name, {_HINT}")
