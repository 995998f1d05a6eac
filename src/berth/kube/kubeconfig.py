"""Finds a cluster as kubectl does: in a kubeconfig, or from inside a pod."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from berth.base.errors import InputError, accessing, located
from berth.formats.documents import parse_first_document
from berth.kube.clock import Clock
from berth.kube.credentials import Cluster, Credentials, User
from berth.model.codec import convert
from berth.model.identity import Identity
from berth.model.meta import Model

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_BASE64_FIELDS = ("certificate-authority-data", "client-certificate-data", "client-key-data")


class NoCluster(InputError):
    """There is no kubeconfig, and this is not a pod."""


@dataclass(frozen=True)
class Connection:
    """How to reach one cluster. Its string names the server and the context."""

    cluster: Cluster = field(repr=False)
    credentials: Credentials = field(repr=False)
    source: str
    """`context NAME`, or `in-cluster`, and who is impersonated."""
    namespace: str = "default"
    """The context's namespace, or the pod's own."""

    @property
    def server(self) -> str:
        return self.cluster.server

    def __str__(self) -> str:
        return f"{self.server} ({self.source})"


class _Context(Model, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(Model, frozen=True):
    name: str = ""
    cluster: Cluster = Cluster()
    user: User = User()
    context: _Context = _Context()


class _Config(Model, frozen=True, rename="kebab"):
    current_context: str = ""
    clusters: tuple[_Entry, ...] = ()
    users: tuple[_Entry, ...] = ()
    contexts: tuple[_Entry, ...] = ()


def find_cluster(
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    *,
    identity: Identity | None = None,
    clock: Clock = time.time,
) -> Connection:
    """Return the connection that kubectl would use.

    It comes from the given file, or else from the files in $KUBECONFIG or ~/.kube/config, or else from the pod's
    ServiceAccount. `clock` decides when credentials have expired.
    """
    if kubeconfig:
        paths = [Path(kubeconfig).expanduser()]
    else:
        named = os.environ.get("KUBECONFIG") or "~/.kube/config"
        paths = [Path(os.path.expanduser(name)) for name in named.split(os.pathsep) if name]  # noqa: PTH111
        paths = [path for path in paths if os.path.exists(path)]  # noqa: PTH110
    configs = [_load(path) for path in paths]
    # A file that was asked for by name never falls back to the pod's cluster, since it may be meant for another one.
    if not (kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ and all(map(_is_empty, configs)):
        return _in_cluster(clock, identity)
    if not configs:
        raise NoCluster("no cluster to talk to: pass --kubeconfig, set KUBECONFIG, or run in a pod")
    return _connect(configs, context, ", ".join(map(str, paths)), clock, identity)


def from_kubeconfig_data(document: Any, context: str | None = None, *, origin: str = "kubeconfig") -> Connection:
    """Return the connection of a parsed kubeconfig. It can name files and programs, so check an untrusted one first."""
    return _connect([_convert(document, origin)], context, origin, time.time)


def parse_kubeconfig(text: bytes | str, origin: str = "kubeconfig") -> Any:
    """Parse YAML or JSON. An error never quotes the text, which holds secrets."""
    try:
        return parse_first_document(text, origin) or {}
    except InputError as error:
        line = error.file.removeprefix(origin).lstrip(":")
        raise InputError(f"not valid YAML at line {line}" if line else "not valid YAML", file=origin) from None


def own_namespace() -> str | None:
    """Return the namespace of the pod that this process runs in, if it runs in one."""
    try:
        return os.environ.get("POD_NAMESPACE") or (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        return None


def home_namespace(given: str | None = None) -> str:
    """Return the namespace in which a part keeps its own objects, such as its Lease."""
    return given or own_namespace() or "kube-system"


def _is_empty(config: _Config) -> bool:
    return config == _Config()


def _in_cluster(clock: Clock, identity: Identity | None) -> Connection:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    cluster = Cluster(
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"),
    )
    user, whom = _impersonating(User(token_file=str(SERVICE_ACCOUNT / "token")), identity)
    return Connection(cluster, Credentials(cluster, user, clock), f"in-cluster{whom}", own_namespace() or "default")


def _impersonating(user: User, identity: Identity | None) -> tuple[User, str]:
    """Return the user with the flags applied, and words that say so."""
    if identity is None:
        return user, ""
    name = identity.user or user.as_user
    if not name:
        raise InputError("is needed for --as-group and --as-uid", field="--as")
    user = replace(user, as_user=name, as_groups=identity.groups or user.as_groups, as_uid=identity.uid or user.as_uid)
    return user, f", as {name}"


def _convert(document: Any, origin: str) -> _Config:
    with located(file=origin):
        return convert(_without_line_breaks(document), _Config)


def _without_line_breaks(value: Any, key: str = "") -> Any:
    """Join the lines of each base64 field, such as `certificate-authority-data`. Go's decoder ignores line breaks."""
    if isinstance(value, dict) and key != "extension":
        return {name: _without_line_breaks(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_line_breaks(item) for item in value]
    return "".join(value.split()) if isinstance(value, str) and key in _BASE64_FIELDS else value


def _load(path: Path) -> _Config:
    with accessing(path):
        config = _convert(parse_kubeconfig(path.read_bytes(), str(path)), str(path))
    folder = path.absolute().parent
    return replace(
        config,
        clusters=tuple(_with_absolute_paths(entry, folder) for entry in config.clusters),
        users=tuple(_with_absolute_paths(entry, folder) for entry in config.users),
    )


def _with_absolute_paths(entry: _Entry, folder: Path) -> _Entry:
    """Resolve the entry's relative paths against the folder of its own file."""

    def resolve(path: str) -> str:
        return path and str(folder / path)

    cluster, user, plugin = entry.cluster, entry.user, entry.user.exec
    if plugin and os.sep in plugin.command:
        plugin = replace(plugin, command=resolve(plugin.command))
    return replace(
        entry,
        cluster=replace(cluster, certificate_authority=resolve(cluster.certificate_authority)),
        user=replace(
            user,
            token_file=resolve(user.token_file),
            client_certificate=resolve(user.client_certificate),
            client_key=resolve(user.client_key),
            exec=plugin,
        ),
    )


def _connect(
    configs: list[_Config], name: str | None, origin: str, clock: Clock, identity: Identity | None = None
) -> Connection:
    def find(section: str, wanted: str) -> _Entry:
        # The first file to define a name wins.
        for config in configs:
            for entry in getattr(config, f"{section}s"):
                if entry.name == wanted:
                    return entry  # type: ignore[no-any-return]
        raise InputError(f"there is no {section} named {wanted!r}", file=origin)

    name = name or next((config.current_context for config in configs if config.current_context), "")
    if not name:
        raise NoCluster("there is no current-context; choose one with --context", file=origin)
    context = find("context", name).context
    cluster = find("cluster", context.cluster).cluster
    user = find("user", context.user).user if context.user else User()
    server = cluster.server if "://" in cluster.server else f"https://{cluster.server}"
    if cluster.proxy_url.startswith("socks"):
        problem = "must be an http or https URL: SOCKS is not supported, so forward a port with `ssh -L` instead"
        raise InputError(problem, file=origin, subject=context.cluster, field="proxy-url")
    for place, url in (("server", server), ("proxy-url", cluster.proxy_url)):
        if url and not _is_http(url):
            raise InputError("must be an http or https URL", file=origin, subject=context.cluster, field=place)
    if urlsplit(server).username is not None:
        raise InputError("must not hold a user name", file=origin, subject=context.cluster, field="server")
    if urlsplit(server).scheme == "http":
        user = User()  # Like kubectl, send no credentials in the clear.
    cluster = replace(cluster, server=server.rstrip("/"))
    user, whom = _impersonating(user, identity)
    return Connection(
        cluster, Credentials(cluster, user, clock), f"context {name}{whom}", context.namespace or "default"
    )


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
