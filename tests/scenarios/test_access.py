"""Tokens, TLS, addresses, and limits on clients."""

import contextlib
import json
import re
import resource
import shutil
import socket
import ssl

import httpx
import pytest

from rig.certificates import issue, key_of
from rig.daemon import eventually, run

pytestmark = pytest.mark.long

PROXIES = dict.fromkeys(("http_proxy", "https_proxy", "ALL_PROXY"), "http://127.0.0.1:9")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_token_guards_all_but_the_probes_and_can_be_replaced(host, serve, cli):
    (file := host.folder / "token").write_bytes(b"\xef\xbb\xbfold-secret\r\n")
    daemon = serve(token_file=file, client={"headers": bearer("old-secret")})
    daemon.settled()

    paths = [*daemon.get("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"]
    for wrong in ("", "Bearer", "Bearer old-secre", "Basic old-secret"):
        statuses = {
            path: daemon.get(path, headers={"Authorization": wrong}).status_code for path in paths
        }
        assert {path for path in paths if statuses[path] != 401} == {"/healthz", "/readyz"}
    assert cli("check", "--token-file", file, env=PROXIES).exit_code == 0
    assert "bearer token is needed" in cli("check").stdout

    file.write_text("")
    assert daemon.get("/metrics").status_code == 401
    assert daemon.get("/metrics", headers={"Authorization": "Bearer"}).status_code == 401
    file.write_text("new-secret")
    assert daemon.get("/metrics").status_code == 401
    assert daemon.get("/metrics", headers=bearer("new-secret")).status_code == 200
    report = cli("doctor", "--json", "--token-file", file, env={"API_KEY": "other-secret"}).stdout
    assert "-secret" not in daemon.log + report + cli("check-config", "--token-file", file).stdout


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot be read"), (" \n", "is empty"), ("a\nb", "one word")]
)
def test_a_bad_token_file_stops_the_start(host, cli, content, cause):
    file = host.folder / "token"
    if content is not None:
        file.write_text(content)

    result = cli("serve", "--token-file", file)

    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_half_set_security_never_means_open(host, cli):
    assert cli("serve", env={"NODETALLY_TOKEN_FILE": ""}).exit_code == 2
    assert "no effect without tls_cert_file" in cli("serve", tls_client_ca_file="/ca").stderr
    assert "tls_cert_file: /no/such" in cli("serve", tls_cert_file="/no/such").stderr


def test_tls_with_client_certificates_and_a_command_that_speaks_it(host, serve, cli):
    ca, other_ca = issue(host.folder, "ca"), issue(host.folder, "other-ca")
    server, client = issue(host.folder, "server", ca), issue(host.folder, "client", ca)
    stranger = issue(host.folder, "stranger", other_ca)
    tls = dict(tls_cert_file=server, tls_key_file=key_of(server), tls_client_ca_file=ca)
    daemon = serve(**tls)

    def wait(certificate, *flags, timeout="500ms", **settings):
        if certificate:
            settings |= dict(client_cert_file=certificate, client_key_file=key_of(certificate))
        return cli("wait", "--timeout", timeout, *flags, **settings)

    assert wait(client, timeout="30s", **tls).exit_code == 0
    assert wait(None, **tls).exit_code == wait(stranger, **tls).exit_code == 3
    shown = dict(client_cert_file=client, client_key_file=key_of(client))
    # By URL the name counts, and this certificate does not name 127.0.0.1.
    assert "mismatch" in cli("check", "--url", daemon.url, ca_file=ca, **shown).stdout
    assert "verify failed" in cli("check", tls_cert_file=stranger, **shown).stdout
    with pytest.raises((httpx.TransportError, ssl.SSLError)):
        daemon.get("/healthz")


def test_a_renewed_certificate_is_served_once_its_key_is_there(host, serve, cli):
    ca, other_ca = issue(host.folder, "ca"), issue(host.folder, "other-ca")
    server, renewed = issue(host.folder, "server", ca), issue(host.folder, "renewed", ca)
    client, stranger = issue(host.folder, "client", ca), issue(host.folder, "stranger", other_ca)
    old = shutil.copy(server, host.folder / "old.crt")
    serve(tls_cert_file=server, tls_key_file=key_of(server), tls_client_ca_file=ca)

    def answers(trusted, shown=client, timeout="30s"):
        files = dict(tls_cert_file=trusted, client_cert_file=shown, client_key_file=key_of(shown))
        return cli("wait", "--timeout", timeout, **files).exit_code == 0

    renewed.replace(server)
    assert answers(old)
    key_of(renewed).replace(key_of(server))
    assert answers(server)
    assert not answers(server, stranger, timeout="500ms")


def test_ipv6(host, serve, cli):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    daemon = serve(listen="[::1]:0")
    daemon.settled()

    assert cli("check").exit_code == cli("check", "--url", daemon.url).exit_code == 0


def connect(daemon, data=b""):
    connection = socket.create_connection(("127.0.0.1", daemon.port), timeout=30)
    connection.sendall(data)
    return connection


def refusal(connection):
    with connection, connection.makefile("rb") as stream:
        return json.loads(stream.read().rpartition(b"\r\n\r\n")[2])["status"]


def test_oversized_and_slow_requests_are_refused_and_not_logged(host, serve):
    daemon = serve()
    daemon.settled()
    log, get = daemon.log, b"GET /healthz HTTP/1.1\r\n"
    requests = [
        (b"GET /" + b"a" * 5000, 414),
        (get + b"X: " + b"a" * 100_000, 431),
        (get + b"X: a\r\n" * 101 + b"\r\n", 431),
        (get + b"Content-Length: 999999999\r\n\r\n", 413),
        (get + b"Transfer-Encoding: chunked\r\n\r\n", 413),
        (b"\x16\x03\x01 not HTTP", 400),
        (b"", 408),
        (get + b"X: never ends", 408),
        (get + b"\r\n" + get, 408),
    ]

    connections = [connect(daemon, data) for data, _ in requests]

    assert list(map(refusal, connections)) == [status for _, status in requests]
    assert daemon.log == log


def test_idle_connections_give_way_to_a_scrape(host, serve):
    host.add_nvidia()
    daemon = serve(before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400)))
    daemon.settled()

    with contextlib.ExitStack() as stack:
        for _ in range(12):
            for _ in range(50):
                stack.enter_context(connect(daemon, b"GET /"))
            with connect(daemon, b"GET /metrics HTTP/1.1\r\n\r\n") as scrape:
                assert scrape.recv(12) == b"HTTP/1.1 200"

    assert daemon.after_polls(2).data["warnings"] == []


def test_a_client_that_does_not_read_is_cut_off(host, serve):
    host.add_nvidia(64)
    daemon = serve(interval="1h", max_age="2h", deadline="20s")
    daemon.settled()

    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", daemon.port))

        def cut_off():
            try:
                connection.sendall(b"GET /metrics HTTP/1.1\r\n\r\n" * 4)
            except OSError:
                return True

        eventually(cut_off)

    assert run(host, "check").returncode == 0


def test_pipelined_requests_are_answered_in_order_up_to_the_limit(host, serve):
    daemon = serve()
    daemon.settled()
    pair = b"GET /healthz HTTP/1.1\r\n\r\nGET /nowhere HTTP/1.1\r\n\r\n"
    last = b"GET /readyz HTTP/1.1\r\nConnection: close\r\n\r\n"

    def statuses(requests):
        with connect(daemon, requests) as connection, connection.makefile("rb") as stream:
            with contextlib.suppress(ConnectionResetError):
                return re.findall(rb"HTTP/1.1 (\d+)", stream.read())
            return []

    assert statuses(pair * 15 + last) == [b"200", b"404"] * 15 + [b"200"]
    assert statuses(pair * 50 + last) == []


def test_a_tls_handshake_that_never_comes_is_cut_off(host, serve):
    certificate = issue(host.folder, "server")
    daemon = serve(tls_cert_file=certificate, tls_key_file=key_of(certificate))
    # The socket's own timeout is half of what asyncio would allow.
    with connect(daemon) as connection, contextlib.suppress(ConnectionResetError):
        assert connection.recv(1) == b""
    assert daemon.get("/healthz").status_code == 200
