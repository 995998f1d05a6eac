"""Which live cluster a what-if reads, and as whom."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from berth.model.identity import Identity

if TYPE_CHECKING:
    from berth.kube.kubeconfig import Connection


@dataclass(frozen=True, slots=True)
class ClusterOptions:
    """Each field that is not set has kubectl's default."""

    kubeconfig: str | os.PathLike[str] | None = None
    context: str | None = None
    identity: Identity | None = None

    @property
    def is_chosen(self) -> bool:
        """Whether the user asked for a cluster, rather than leaving it to the defaults."""
        return bool(self.kubeconfig or self.context or self.identity)

    def find(self) -> "Connection":
        from berth.kube.kubeconfig import find_cluster  # An answer from files needs no API client.

        return find_cluster(self.kubeconfig, self.context, identity=self.identity)
