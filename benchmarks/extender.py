"""How long `berth extender` takes to answer kube-scheduler, over HTTP, for a cached image."""

import argparse
import http.client
import json
import statistics
import sys
import time
from contextlib import closing

from benchmarks.harness import MEBIBYTE, bulk_create, peak_rss, print_table
from berth.sandbox.control_plane import ControlPlane
from tests.support.objects import node, pod
from tests.support.processes import Processes, free_port
from tests.support.registry import Registry

TARGET_MS = 5


def measure(connection, path, request, calls):
    """Return the last reply, and each call's milliseconds from sending the request to having the whole reply."""
    body, times = json.dumps(request).encode(), []
    for _ in range(calls + 10):
        started = time.perf_counter()
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
        times.append((time.perf_counter() - started) * 1000)
        assert response.status == 200, reply
    return json.loads(reply), times[10:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--calls", type=int, default=500)
    options = parser.parse_args()
    names = [f"ip-10-0-{index // 250}-{index % 250}.eu-west-1.compute.internal" for index in range(options.nodes)]
    on_arm = names[::10]
    listen, rows = f"127.0.0.1:{free_port()}", []
    with ControlPlane() as plane, Registry() as registry, Processes() as processes:
        bulk_create(plane, [node(name, arch="amd64" if index % 10 else "arm64") for index, name in enumerate(names)])
        flags = ("--kubeconfig", plane.kubeconfig, "--listen", listen, "--insecure-registry", registry.host)
        extender = processes.part("extender", *flags).wait_ready()
        cases = [
            ("filter, arm64-only image", registry.push("arm:1", "arm64"), on_arm),
            ("filter, multi-architecture image", registry.push("both:1", "arm64", "amd64"), names),
            ("prioritize, no plugins or groups", "unread", None),
        ]
        with closing(http.client.HTTPConnection(listen)) as connection:
            for title, image, want in cases:
                request = {"Pod": pod("web", image=image, cpu=1), "Nodes": None, "NodeNames": names}
                reply, times = measure(connection, f"/{title.partition(',')[0]}", request, options.calls)
                assert reply["NodeNames"] == want if want else len(reply) == len(names)
                rows.append((title, statistics.median(times), statistics.quantiles(times, n=100)[98]))
        memory = peak_rss(extender.pid) / MEBIBYTE
    title = f"{options.nodes:,} node names, a tenth of them arm64; {options.calls} calls; peak memory {memory:.0f} MiB"
    print_table(title, ("call", "median ms", "p99 ms"), rows)
    if any(median > TARGET_MS for title, median, _ in rows if title.startswith("filter")):
        sys.exit(f"filter is over the target of {TARGET_MS} ms")


if __name__ == "__main__":
    main()
