"""The servers in examples/protocols, with clients that others wrote."""

import hashlib
import queue
import random
import shutil
import smtplib
import socket
import ssl
import time

import pytest
import trustme
from marks import RESETS_ARE_SEEN, measures_memory, needs_proc
from support import (
    LOCAL,
    PATIENCE,
    WINDOWS,
    connect,
    finish,
    flood,
    in_background,
    is_ended,
    read,
    read_to_end,
    reset,
    run,
    status,
)


@pytest.fixture
def example(launch, free_address):
    def start(name, *arguments):
        address = free_address()
        return address, launch(address, f"protocols/{name}.py", spell(address), *arguments)

    return start


def spell(address):
    return "{}:{}".format(*address)


def test_paho_publishes_and_subscribes_and_a_silent_client_is_dropped(example):
    mqtt = pytest.importorskip("paho.mqtt.client")
    address, _ = example("mqtt")
    heard = queue.SimpleQueue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_subscribe = lambda *_: heard.put("subscribed")
    client.on_disconnect = lambda *_: heard.put("disconnected")
    client.on_message = lambda _, __, message: heard.put((message.topic, message.payload))
    client.connect(*address, keepalive=2)
    client.loop_start()
    try:
        client.subscribe([("a/+/c", 0), ("b/#", 0)])
        assert heard.get(timeout=PATIENCE) == "subscribed"
        with connect(address) as silent:
            began = time.monotonic()
            silent.sendall(b"\x10\x0c\0\4MQTT\4\2\0\1\0\0")  # a keep-alive of one second
            assert read(silent, 4) == b"\x20\2\0\0"
            assert is_ended(silent) and time.monotonic() - began > 1.4
        sizes = {"a/b/c": 0, "b": 200, "b/c/d": 20_000, "a/x/c": 500_000}
        sent = [(topic, random.Random(size).randbytes(size)) for topic, size in sizes.items()]
        for topic, payload in [("a/b", b"no"), ("a/b/c/d", b"no"), *sent]:
            client.publish(topic, payload)
        assert [heard.get(timeout=PATIENCE) for _ in sent] == sent
    finally:
        client.disconnect()
        client.loop_stop()


def test_pymemcache_stores_values_that_hold_newlines(example):
    base = pytest.importorskip("pymemcache.client.base")
    client = base.Client(example("memcached")[0], timeout=PATIENCE)
    values = {"empty": b"", "lines": b"a\r\nEND\r\nb\n", "big": random.Random(1).randbytes(2**20)}
    try:
        assert client.set_many(values, noreply=False) == []
        assert client.get_many([*values, "absent"]) == values
        client.set("lines", b"\n")
        assert client.get("lines") == b"\n"
        assert client.delete("lines", noreply=False) and client.get("lines") is None
    finally:
        client.close()


BODY = b"Subject: one\r\n\r\n.a dot\r\nQUIT\r\n"
DIGEST = hashlib.sha256(BODY).hexdigest()


def test_smtplib_sends_in_the_clear_and_after_starttls(example, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(tmp_path / "pem")
    address, sink = example("smtp", tmp_path / "pem")
    with smtplib.SMTP(*address, "client.test", PATIENCE) as client:
        client.sendmail("a@a.test", ["b@b.test"], BODY)
        client.starttls(context=context)
        client.sendmail("a@a.test", ["b@b.test", "c@c.test"], BODY)
        assert not client.has_extn("starttls")
    assert [sink.stdout.readline() for _ in range(2)] == [
        f"1 plain {DIGEST}\n",
        f"2 TLS {DIGEST}\n",
    ]


@pytest.mark.skipif(WINDOWS, reason="there terminate() is no signal")
def test_a_stopping_sink_finishes_the_mail_that_has_begun(example):
    address, sink = example("smtp")
    with (
        smtplib.SMTP(*address, "client.test", PATIENCE) as idle,
        smtplib.SMTP(*address, "client.test", PATIENCE) as busy,
    ):
        busy.mail("a@a.test")
        sink.terminate()
        assert idle.getreply()[0] == 421
        assert busy.rcpt("b@b.test")[0] == busy.data(BODY)[0] == 250
        assert busy.getreply()[0] == 421
    assert sink.stdout.read() == f"1 plain {DIGEST}\n" and sink.wait(PATIENCE) == 0


@pytest.fixture
def proxied(example):
    """Makes pairs of sockets with the proxy between them."""
    with socket.create_server(LOCAL) as listener:
        listener.settimeout(PATIENCE)
        address, process = example("proxy", spell(listener.getsockname()))
        listener.accept()[0].close()  # the one that found the proxy up

        def pair():
            near, far = connect(address), listener.accept()[0]
            far.settimeout(PATIENCE)
            return near, far

        pair.process = process
        yield pair


def test_the_proxy_passes_on_half_closes_and_resets(proxied):
    data = random.Random(2).randbytes(3_000_000)
    for step in (1, -1):
        first, second = proxied()[::step]
        with first, second, in_background(finish, first, data) as answer:
            assert read_to_end(second) == data
            assert finish(second, data[::-1]) == b""
            assert answer.result(PATIENCE) == data[::-1]
    near, far = proxied()
    with near:
        reset(far)
        if RESETS_ARE_SEEN:
            with pytest.raises(ConnectionError):
                near.recv(1)


@needs_proc
@measures_memory
def test_the_proxy_holds_little_for_a_stalled_side_and_still_relays_from_it(proxied):
    near, far = proxied()
    with near, far:
        before = status("VmRSS", proxied.process.pid)
        sent = flood(near, 2**30)
        assert status("VmRSS", proxied.process.pid) - before < 4 * 2**20
        far.sendall(b"still here")
        assert read(near, 10) == b"still here"
        assert read(far, sent) == b"x" * sent


@pytest.mark.slow
@pytest.mark.skipif(WINDOWS or not shutil.which("redis-benchmark"), reason="needs Redis")
@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs Redis")
def test_redis_benchmark_through_the_proxy(example, launch, free_address, tmp_path):
    redis = free_address()
    launch(redis, "redis-server", "--bind", redis[0], "--port", redis[1], cwd=tmp_path)
    address, _ = example("proxy", spell(redis))
    load = ["-t", "incr", "-c", 100, "-P", 4, "-n", 20_000, "-q"]
    assert run(["redis-benchmark", "-h", address[0], "-p", address[1], *load]).returncode == 0
    with connect(address) as sock:
        count = int(finish(sock, b"GET counter:__rand_int__\r\n").split()[1])
    assert 20_000 <= count <= 20_000 + 100 * 4  # it may finish a pipeline that it has begun
