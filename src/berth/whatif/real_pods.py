"""Completes a scenario with the pods that autoscalers and operators will make, and with the API server's answers."""

import os
from dataclasses import dataclass, replace

from berth.base.errors import InputError
from berth.kinds.table import read_table
from berth.manifests.autoscaling import with_autoscalers
from berth.manifests.custom_workloads import CustomWorkloads
from berth.manifests.inventory import Inventory
from berth.manifests.scenario import Scenario
from berth.whatif.cluster_options import ClusterOptions

Source = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class PodOptions:
    replicas: str = "min"
    """Whether autoscaled workloads are planned with at least their `min` replicas, or with their `max`."""
    server_dry_run: bool = False
    kinds: Source | None = None
    """A file that describes more custom kinds."""

    def __post_init__(self) -> None:
        if self.replicas not in ("min", "max"):
            raise InputError(f"must be min or max, not {self.replicas!r}", field="--replicas")


def with_real_pods(base: Scenario, inventory: Inventory, options: PodOptions, cluster: ClusterOptions) -> Scenario:
    custom = CustomWorkloads(inventory, base, read_table(options.kinds))

    def scaled(*, at_most: bool) -> Scenario:
        return with_autoscalers(custom.added_to(base, at_most=at_most), at_most=at_most)

    scenario = scaled(at_most=options.replicas == "max")
    if scenario.growing:
        scenario = replace(scenario, at_maximum=lambda: scaled(at_most=True))
    if options.server_dry_run:
        from berth.whatif.dry_run import ask_api_server

        scenario = ask_api_server(scenario, inventory, cluster)
    return scenario
