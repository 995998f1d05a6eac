"""Scheduling profiles, built from their configuration."""

from collections.abc import Sequence
from typing import Any

from berth.base.errors import InputError, located
from berth.engine.config import PluginEntry, Plugins, PluginSet, ProfileConfig
from berth.engine.plugin import Plugin
from berth.engine.registry import BUILT_IN, PreemptionArgs, Registration, default_plugins, look_up, overrides
from berth.model.codec import convert
from berth.model.duration import seconds
from berth.model.extender import Extender, ignored_resources
from berth.model.features import DEFAULT_FEATURES, Features

_FIELDS = dict(zip(Plugins.__struct_fields__, Plugins.__struct_encode_fields__, strict=True))


class Profile:
    """The plugins that are enabled at each extension point, in the order in which kube-scheduler would run them."""

    def __init__(
        self, config: ProfileConfig, extenders: Sequence[Extender] = (), features: Features = DEFAULT_FEATURES
    ) -> None:
        self.features = features
        self.name = config.scheduler_name
        known = _registrations(config)
        multi_point = _merge_with_defaults(config.plugins.multi_point, features)
        order = {
            point: _order(
                getattr(config.plugins, point), [e.name for e in multi_point if _extends(known[e.name], point)]
            )
            for point in _FIELDS
        }
        self.has_coscheduling = any("Coscheduling" in names for names in order.values())
        order = {point: [name for name in names if name != "Coscheduling"] for point, names in order.items()}
        self.plugins = _instantiate(config, known, extenders)
        """Every plugin by name, whether it is enabled or not."""
        self.pre_filters = [
            # A Filter needs its state, so its PreFilter runs even if the profile does not enable that.
            (name, self.plugins[name])
            for name in dict.fromkeys(order["pre_filter"] + order["filter"])
        ]
        self.filters = order["filter"]
        weights = {entry.name: entry.weight or 1 for entry in (*multi_point, *config.plugins.score.enabled)}
        self.scorers = [
            (name, self.plugins[name], weights[name])
            for name in order["score"]
            if overrides(type(self.plugins[name]), "score")
        ]
        self.post_filters = order["post_filter"]
        self.preemption: PreemptionArgs = self.plugins["DefaultPreemption"].args
        self.bind_timeout_seconds: int = self.plugins["VolumeBinding"].args.bind_timeout_seconds
        self.device_binding_seconds = seconds(self.plugins["DynamicResources"].args.binding_timeout)
        self.user_plugins = frozenset(order["filter"] + order["score"]) - BUILT_IN.keys()

    def add_filter(self, name: str, plugin: Plugin) -> None:
        """Enable a filter that belongs to a part and that no configuration names. It runs before the others."""
        self.plugins[name] = plugin
        self.pre_filters.insert(0, (name, plugin))
        self.filters.insert(0, name)

    def add_scorer(self, name: str, plugin: Plugin, weight: int) -> None:
        """Enable a score plugin that belongs to a part and that no configuration names."""
        self.plugins[name] = plugin
        self.scorers.append((name, plugin, weight))


def _extends(registration: Registration, point: str) -> bool:
    return point in registration.points.split()


def _registrations(config: ProfileConfig) -> dict[str, Registration]:
    known = dict(BUILT_IN)
    for point, field in _FIELDS.items():
        entries = getattr(config.plugins, point).enabled
        for position, entry in enumerate(entries):
            with located(field=f"plugins.{field}.enabled[{position}]"):
                known[entry.name] = known.get(entry.name) or look_up(entry.name)
                if point != "multi_point" and not _extends(known[entry.name], point):
                    raise InputError(f"plugin {entry.name} does not extend {field}")
                if any(earlier.name == entry.name for earlier in entries[:position]):
                    raise InputError(f"plugin {entry.name} is listed twice")
    return known


def _merge_with_defaults(custom: PluginSet, features: Features) -> list[PluginEntry]:
    """Merge `multiPoint` with the default plugins, as `mergePluginSet` in apis/config/v1/default_plugins.go does.

    A default plugin that is listed again keeps its position, and takes the new weight.
    """
    disabled = {entry.name for entry in custom.disabled}
    merged = {
        name: PluginEntry(name, registration.weight)
        for name, registration in default_plugins(features).items()
        if disabled.isdisjoint((name, "*"))
    }
    merged.update({entry.name: entry for entry in custom.enabled})
    return list(merged.values())


def _order(custom: PluginSet, multi_point: list[str]) -> list[str]:
    """Order one extension point's plugins, as `expandMultiPointPlugins` in framework/runtime/framework.go does.

    A `multiPoint` plugin that is also listed at this point moves to the front. Any other listed plugin goes last.
    """
    disabled = {entry.name for entry in custom.disabled}
    inherited = [name for name in multi_point if disabled.isdisjoint((name, "*"))]
    listed = [entry.name for entry in custom.enabled]
    return list(dict.fromkeys([*(name for name in listed if name in inherited), *inherited, *listed]))


def _instantiate(
    config: ProfileConfig, known: dict[str, Registration], extenders: Sequence[Extender]
) -> dict[str, Plugin]:
    ignored = sorted(ignored_resources(extenders))
    imposed: dict[str, dict[str, Any]] = {"NodeResourcesFit": {"ignoredResources": ignored}} if ignored else {}

    def build(name: str, arguments: dict[str, Any]) -> Plugin:
        plugin = (known.get(name) or look_up(name)).plugin
        arguments = {key: value for key, value in arguments.items() if key not in ("apiVersion", "kind")}
        with located(subject=f"plugin {name}", field="args"):
            return plugin(convert(arguments | imposed.get(name, {}), plugin.Args))

    plugins: dict[str, Plugin] = {}
    for position, entry in enumerate(config.plugin_config):
        with located(field=f"pluginConfig[{position}]"):
            if entry.name in plugins:
                raise InputError(f"plugin {entry.name} is configured twice")
            plugins[entry.name] = build(entry.name, entry.args)
    return plugins | {name: build(name, {}) for name in known if name not in plugins}
