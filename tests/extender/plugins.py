"""Plugins as a user would write them, and a way to install them for one test."""

import shutil

import numpy as np

from berth.engine.plugin import Plugin, PluginArgs, Rejection


class _Args(PluginArgs, frozen=True):
    label: str = "rack"


class NeedsLabel(Plugin):
    Args = _Args

    def filter(self, cluster, pod, state, slots):
        if pod.pod.name == "crash":
            raise ZeroDivisionError("oops")
        yield Rejection(~cluster.nodes.has_label(self.args.label)[slots], f"no {self.args.label}", unresolvable=True)
        yield Rejection(cluster.nodes.requested("pods")[slots] > 0, "taken")


class LikesFast(Plugin):
    def score(self, cluster, pod, state, slots):
        return np.where(cluster.nodes.has_label("fast")[slots], 100, 0)


CONFIG = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "profiles": [
        {
            "plugins": {"multiPoint": {"enabled": [{"name": "NeedsLabel"}, {"name": "LikesFast", "weight": 3}]}},
            "pluginConfig": [{"name": "NeedsLabel", "args": {"label": "disk"}}],
        },
        {"schedulerName": "plain"},
    ],
}


def install(folder):
    """Make this module a distribution, and return the folder to put on the import path."""
    shutil.copy(__file__, folder / "my_plugins.py")
    record = folder / "my_plugins-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugins\nVersion: 1\n")
    entries = "".join(f"{name} = my_plugins:{name}\n" for name in ("NeedsLabel", "LikesFast"))
    (record / "entry_points.txt").write_text(f"[berth.plugins]\n{entries}")
    return folder
