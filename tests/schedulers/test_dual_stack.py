"""Here, because listening on every interface is safe only inside the private network."""

import httpx


def test_the_ipv6_wildcard_takes_ipv4_too(serve):
    port = serve(listen="[::]:0").port

    for address in ("127.0.0.1", "[::1]"):
        assert httpx.get(f"http://{address}:{port}/healthz", trust_env=False).status_code == 200
