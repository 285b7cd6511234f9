"""Who gets a connection: on which port, with which proof, and under TLS."""

import contextlib
import socket
import threading
from concurrent.futures import Future

import pytest

import tensorrelay as tr
from tensorrelay_workers.comm import switchboard
from tensorrelay_workers.comm.handshake import DRIVER
from tensorrelay_workers.comm.sockets import ANY_PORT, Endpoint, parse_ports
from tests.comm.rig import eventually
from tests.support.certificates import tls_environment


def call(endpoint):
    if not endpoint.is_local:
        return socket.create_connection(endpoint, 20)
    stream = socket.socket(socket.AF_UNIX)
    stream.settimeout(20)
    stream.connect(endpoint.host)
    return stream


def heard(stream):
    """All that comes before the other end hangs up."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := stream.recv(1 << 16):
            data += more
    return data


def dial(end, endpoint, identity):
    outcome = Future()
    end.do(end.gateway._switchboard.dial, endpoint, identity, lambda *both: outcome.set_result(both))
    return outcome.result(20)


@contextlib.contextmanager
def tapped(endpoint):
    """An endpoint that relays one connection to another, and the bytes that went there."""
    seen = bytearray()

    def relay(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                target.sendall(data)

    def serve():
        near, far = stack.enter_context(server.accept()[0]), stack.enter_context(call(endpoint))
        threading.Thread(target=relay, args=(far, near, bytearray()), daemon=True).start()
        relay(near, far, seen)

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=serve, daemon=True).start()
        yield Endpoint(*server.getsockname()), seen


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("said", [b"GET / HTTP/1.1\r\n" * 9, bytes(56), b"\xff" * 50_000, b"short", b""])
def test_a_stranger_gets_only_a_challenge_and_is_soon_dropped(ends, monkeypatch, said, is_local):
    monkeypatch.setattr(switchboard, "HANDSHAKE_SECONDS", 0.05 if len(said) < 56 else 60)
    (a,) = ends(1, "tcp")
    with call(a.do(a.gateway.listen, is_local)) as stranger:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(said)
        assert len(heard(stranger)) <= 16
    assert (a.channels._streams, a.drivers.qsize(), a.gateway._switchboard._attempts) == ({}, 0, {})


def test_a_crowd_of_silent_strangers_is_bounded_and_keeps_no_peer_out(ends, monkeypatch):
    monkeypatch.setattr(switchboard, "HANDSHAKE_SECONDS", 60)
    monkeypatch.setattr(switchboard, "MAX_STRANGERS", 4)
    a, b = ends(2, "tcp", connected=False)
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(call(b.do(b.gateway.listen, False))) for _ in range(12)]
        assert [len(heard(each)) for each in crowd[:8]] == [16] * 8
        a.connect(b)
        assert len(b.gateway._switchboard._attempts) == 3


def test_a_proof_is_of_no_use_again_or_for_another_worker(ends):
    a, b = ends(2, "tcp", connected=False)
    endpoint = b.do(b.gateway.listen, False)
    with tapped(endpoint) as (tap, seen):
        connection, _ = dial(a, tap, b.origin)
        with call(endpoint) as stranger:
            stranger.sendall(seen)
            assert len(heard(stranger)) == 16
        assert (len(seen), len(b.connections(a))) == (56, 1)
        connection.close()
    assert "hung up" in str(dial(a, endpoint, b.origin + 1)[1])


def test_a_listener_has_to_prove_the_secret_too(ends):
    (a,) = ends(1, "tcp")
    with socket.create_server(("127.0.0.1", 0)) as server:
        outcome = Future()
        endpoint = Endpoint(*server.getsockname())
        a.do(a.gateway._switchboard.dial, endpoint, DRIVER, lambda _, error: outcome.set_result(error))
        with server.accept()[0] as impostor:
            impostor.sendall(bytes(16 + 32))
            assert "does not know the executor's secret" in str(outcome.result(20))


def test_a_worker_listens_on_its_nodes_address_within_the_range(ends):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        (a,), (b,) = ends(1, "tcp", ports=f"{first}-{first + 50}"), ends(1, "tcp", ports=str(first))
        host, port = a.do(a.gateway.listen, False)
        ((listener, _),) = a.gateway._switchboard._listeners.values()
        assert listener.getsockname() == (host, port) == ("127.0.0.1", port)
        assert first < port <= first + 50
        assert b.do(b.gateway.listen, False) == f"every port from {first} to {first} is taken on 127.0.0.1"


def test_a_range_of_ports_is_read_as_people_write_it():
    texts = [None, " ", "None", "7000", " 7000 - 7002 "]
    assert [*map(parse_ports, texts)] == [ANY_PORT, ANY_PORT, range(0), range(7000, 7001), range(7000, 7003)]


@pytest.mark.parametrize("text", ["0", "9-1", "1-65536", "1-2-3", "-5", "7000,7001", "any", "9" * 5000])
def test_a_bad_range_of_ports_stops_an_executor_before_it_starts(monkeypatch, text):
    monkeypatch.setenv("TENSORRELAY_PORTS", text)
    with pytest.raises(tr.UsageError, match="TENSORRELAY_PORTS must be a range of ports such as 20000-20099"):
        tr.Executor(1)


@pytest.mark.parametrize("is_secured", [False, True])
def test_under_tls_nothing_crosses_in_the_clear(ends, request, is_secured):
    if is_secured:
        request.getfixturevalue("tls")
    a, b = ends(2, "tcp", connected=False)
    with tapped(b.do(b.gateway.listen, False)) as (tap, seen):
        a.do(a.channels.accept, b.origin, dial(a, tap, b.origin)[0])
        a.send(b, 0, b"confidential" * 20_000)
        assert b.receive(a, 0) == [b"confidential" * 20_000]
        assert (b"confidential" in seen, len(seen) > 240_000) == (not is_secured, True)


@pytest.mark.parametrize("fault", ["no key", "bad key", "another authority", "no tls"])
def test_where_tls_cannot_be_had_there_is_no_connection(ends, tls, monkeypatch, tmp_path, fault):
    a, b = ends(2, "tcp", connected=False)
    monkeypatch.setattr(switchboard, "HANDSHAKE_SECONDS", 0.1 if fault == "no tls" else 20)
    endpoint = b.do(b.gateway.listen, False)
    changes = {
        "no key": lambda: {"RAY_TLS_SERVER_KEY": ""},
        "bad key": lambda: {"RAY_TLS_SERVER_KEY": __file__},
        "another authority": lambda: tls_environment(tmp_path),
        "no tls": lambda: {"RAY_USE_TLS": "0"},
    }
    for name, value in changes[fault]().items():
        monkeypatch.setenv(name, value)
    connection, error = dial(a, endpoint, b.origin)
    assert (connection, b.connections(a), type(error)) == (None, [], OSError)
    eventually(lambda: not b.gateway._switchboard._attempts)
    if fault.endswith("key"):
        assert a.do(a.gateway.listen, False).startswith("Ray uses TLS, but")
