"""The server, on 127.0.0.1, with clients that behave and clients that do not."""

import asyncio
import contextlib
import json
import socket
import threading
import time
import urllib.request
from unittest import mock

import numpy as np
import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.tones import HOP, RATE
from unitjax import UserError
from unitjax.serve import server as serving
from unitjax.serve.options import ServerOptions

FRAME = (8000 * np.sin(np.arange(HOP) / 4)).astype("<i2")


@contextlib.contextmanager
def running(talker, reported_host="127.0.0.1"):
    """A server for two sessions. It always listens on 127.0.0.1, whatever it is told that it listens on."""
    with serving.listen(ServerOptions(port=0)) as listener, contextlib.closing(asyncio.new_event_loop()) as loop:
        port = listener.getsockname()[1]
        with mock.patch.object(socket.socket, "getsockname", return_value=(reported_host, port)):
            server = serving.Server(talker, listener, "tones", 2, 1.0)
        server.port, task = port, loop.create_task(server.run())
        (thread := threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])).start()
        try:
            yield server
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


@pytest.fixture
def server(talker):
    with running(talker) as server:
        yield server


def client(server, query=f"rate={RATE}", host=None, **options):
    plug = socket.create_connection(("127.0.0.1", server.port))
    return connect(f"ws://{host or f'127.0.0.1:{server.port}'}/session?{query}", sock=plug, **options)


def closing_reason(connection):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            connection.recv(30)
    return closed.value.rcvd.reason


def exchange(connection, samples):
    connection.send(samples.tobytes())
    return json.loads(connection.recv(30)), np.frombuffer(connection.recv(30), "<i2").reshape(-1, 2)


def wait_until_free(server):
    deadline = time.monotonic() + 30
    while server.free < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_page_is_served_and_may_load_nothing_from_elsewhere(server):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url) as page:
        assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert page.headers.get_content_type() == "text/html" and b"getUserMedia" in page.read()


def test_each_frame_is_answered_with_both_sides(server):
    with client(server) as connection:
        assert json.loads(connection.recv(30))["name"] == "tones"
        connection.send('{"temperature": 0.5}')
        replies, sounds = zip(*(exchange(connection, FRAME) for _ in range(6)), strict=True)
    heard, spoken = np.concatenate(sounds).T
    np.testing.assert_array_equal(heard, np.tile(FRAME, 4))
    assert spoken.any() and replies[-1]["time"] == pytest.approx(3 * HOP / RATE) and replies[-1]["skipped"] == 0
    wait_until_free(server)


def test_a_backlog_is_skipped_and_reported(server):
    with client(server) as connection:
        connection.recv(30)
        reply, _ = exchange(connection, np.tile(FRAME, 250))
    assert reply["skipped"] == reply["time"] == pytest.approx(10 - serving.MAX_BACKLOG_SECONDS)


def test_one_session_too_many_is_told_so_until_another_ends(server):
    with client(server) as first, client(server) as second:
        first.recv(30), second.recv(30)
        with client(server) as third:
            assert "server is full" in closing_reason(third)
        first.socket.shutdown(socket.SHUT_RDWR)  # as when a tab is killed
    wait_until_free(server)


@pytest.mark.parametrize(
    ("message", "reason"),
    [(b"odd", "16-bit"), ("{", "temperature"), ('{"temperature": 0}', "0.1 to 2"), (bytes(2**16 + 2), "exceeds limit")],
    ids=["odd", "json", "range", "size"],
)
def test_a_bad_message_ends_that_session_alone(server, message, reason):
    with client(server) as good, client(server) as bad:
        good.recv(30)
        bad.send(message)
        assert reason in closing_reason(bad)
        assert exchange(good, FRAME)[0]["units"]["unitB"]
    wait_until_free(server)


def test_a_stalled_client_or_one_with_no_rate_is_let_go(server, monkeypatch):
    monkeypatch.setattr(serving, "STALL_SECONDS", 0.2)
    with client(server) as stalled, client(server, "rate=fast") as unknown:
        assert "stalled" in closing_reason(stalled) and "sample rate" in closing_reason(unknown)
    wait_until_free(server)


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        (None, "http://site.example"),
        (None, "http://127.0.0.1:1"),
        (None, "null"),
        ("site.example", "http://site.example"),
    ],
)
def test_another_site_cannot_open_a_session(server, host, origin):
    with pytest.raises(InvalidStatus, match="403"), client(server, host=host, origin=origin):
        pass


def test_a_tunnel_to_another_port_can(server):
    with client(server, host="localhost:1234", origin="http://localhost:1234") as connection:
        assert json.loads(connection.recv(30))["speaks"]


def test_on_another_address_only_the_token_opens_a_session(talker):
    with running(talker, "192.0.2.1") as server:
        for token in ("", "%C3%A9", "wrong"):
            with pytest.raises(InvalidStatus, match="403"), client(server, f"rate={RATE}&token={token}"):
                pass
        with client(server, f"rate={RATE}&token={server.url.partition('#')[2]}", "gpu.example") as connection:
            assert json.loads(connection.recv(30))["speaks"]


def test_a_port_in_use_says_what_to_do(server):
    with pytest.raises(UserError, match="Choose another with --port"):
        serving.listen(ServerOptions(port=server.port))
