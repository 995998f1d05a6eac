"""An engine that runs only the user's own plugins. kube-scheduler has run the built-in ones already."""

from msgspec.structs import replace

from berth.engine import Engine, ProfileConfig, SchedulerConfig
from berth.engine.config import PluginEntry, Plugins, PluginSet
from berth.engine.profile import Profile


def user_engine(config: SchedulerConfig) -> Engine:
    full = Engine(config).profiles.values()
    written = config.profiles or (ProfileConfig(),)
    return Engine(SchedulerConfig(profiles=tuple(map(_user_part, written, full))))


def has_plugins(engine: Engine) -> bool:
    return any(profile.user_plugins for profile in engine.profiles.values())


def _user_part(config: ProfileConfig, full: Profile) -> ProfileConfig:
    own = full.user_plugins
    plugins = Plugins(
        multi_point=PluginSet(disabled=(PluginEntry("*"),)),
        filter=PluginSet(tuple(PluginEntry(name) for name in full.filters if name in own)),
        score=PluginSet(tuple(PluginEntry(name, weight) for name, _, weight in full.scorers if name in own)),
    )
    return replace(
        config, plugins=plugins, plugin_config=tuple(each for each in config.plugin_config if each.name in own)
    )
