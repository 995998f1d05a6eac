"""Impersonation and completion against the real API server."""

import pytest

import berth
from tests.cli.test_completion import offered
from tests.release.test_json import berth as run
from tests.support.objects import deployment, node, pod


@pytest.fixture(scope="module")
def kubeconfig(api, plane):
    api.ensure_namespace("shop")
    api.create_all([node("a"), deployment("web", namespace="shop"), pod("big", namespace="shop", cpu=9)])
    return plane.kubeconfig


def test_as_reads_with_the_rights_of_another_user(kubeconfig, capsys):
    with pytest.raises(berth.InputError, match='User "alice" cannot list resource "nodes"'):
        berth.load(kubeconfig=kubeconfig, as_user="alice")
    admin = "--kubeconfig", kubeconfig, "--as", "alice", "--as-group", "dev", "--as-group", "system:masters"
    status, output = run("explain", *admin, "--as-uid", "7")
    assert status == 1 and b", as alice)" in output
    assert run("snapshot", "--kubeconfig", kubeconfig, "--as", "alice")[0] == 2
    assert run("plan", "--kubeconfig", kubeconfig, "--as-group", "system:masters")[0] == 2
    assert "--as: is needed for --as-group" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "want"), [("explain -n shop", "big deploy/web"), ("plan --drain", "a")])
def test_names_are_completed_from_the_cluster(kubeconfig, typed, want):
    command, *rest = typed.split()
    assert offered("berth", command, "--kubeconfig", str(kubeconfig), *rest, "") == want
