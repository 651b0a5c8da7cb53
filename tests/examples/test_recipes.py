import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, WINDOWS, connect, finish, run, until

RECIPES = ROOT / "examples" / "recipes"
HAPROXY = not WINDOWS and (shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin"))
pytestmark = pytest.mark.slow


def test_dask_locally_and_on_a_cluster_of_two_processes():
    pytest.importorskip("distributed")
    done = run([sys.executable, RECIPES / "with_dask.py"])
    assert done.stdout.splitlines() == ["328350 fastpool"] * 2 + ["2 workers", "running"], (
        done.stderr
    )
    assert done.returncode == 0


@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed")
def test_a_restart_behind_haproxy_answers_every_request_and_knows_its_true_peer(
    launch, free_address, tmp_path_factory, monkeypatch
):
    addresses, admin = {}, str(tmp_path_factory.mktemp("ha") / "a")
    monkeypatch.setenv("ADMIN", admin)

    def place(name):
        addresses[name] = free_address()
        monkeypatch.setenv(name, "{}:{}".format(*addresses[name]))
        return addresses[name]

    def backend(address, label):
        return launch(address, "recipes/behind_haproxy.py", "{}:{}".format(*address), label)

    def tell(state):
        with connect(admin) as sock:
            assert finish(sock, b"set server app/one state %b\n" % state).strip() == b""

    def visit(who):
        for count in range(20_000):
            if done:
                return
            with connect(front) as sock:
                label, _, line = finish(sock, request := b"%d-%d\n" % (who, count)).partition(b" ")
                host, port = sock.getsockname()
            assert line == f"{host} {port} ".encode() + request
            answers.append(label)

    old = backend(place("ONE"), "old")
    backend(place("TWO"), "two")
    launch(front := place("FRONT"), HAPROXY, "-f", RECIPES / "haproxy.cfg")
    answers, done = [], []
    with ThreadPoolExecutor(8) as threads:
        visits = threads.map(visit, range(8))
        try:
            until(lambda: answers.count(b"old") > 100)
            tell(b"drain")
            old.terminate()
            assert old.wait(30) == 0
            backend(addresses["ONE"], "new")
            tell(b"ready")
            until(lambda: answers.count(b"new") > 100)
        finally:
            done.append(True)
        list(visits)
    assert set(answers) == {b"old", b"two", b"new"}
