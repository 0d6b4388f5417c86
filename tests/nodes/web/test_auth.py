import logging
import socket
from urllib.parse import urlsplit

import pytest
from aiohttp import WSServerHandshakeError

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.config.services import read_web_token
from flowprofile.stream.errors import FlowprofileError
from support.dashboard import TOKEN, LiveClient, draw_static_square, fetch, run_dashboard
from support.waiting import wait_until

PRIVATE_PATHS = [
    "/metrics",
    "/api/events",
    "/api/events.csv",
    "/api/overview",
    "/api/events/a/image",
]
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def open_url():
    with run_dashboard({"door": draw_static_square}) as pipeline:
        yield pipeline.web_url


@pytest.fixture(scope="module")
def protected_url(tmp_path_factory):
    file = tmp_path_factory.mktemp("web") / "token"
    file.write_bytes(f"\ufeff{TOKEN} \r\n".encode())
    with run_dashboard({"door": draw_static_square}, web_token_file=file) as pipeline:
        yield pipeline.web_url


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, "127.0.0.1:8080"),
        ("true", "127.0.0.1:8080"),
        (False, None),
        ("off", None),
        (9000, "127.0.0.1:9000"),
        (":9000", "127.0.0.1:9000"),
        ("LocalHost", "127.0.0.1:8080"),
        ("[::1]:81", "[::1]:81"),
    ],
)
def test_address_forms_are_normalized(value, expected):
    assert Settings(web=value).web == expected


@pytest.mark.parametrize("web", ["127.0.0.1:65536", "localhost:http", "a b", "::1", "²", [80]])
def test_invalid_address_is_rejected(web):
    with pytest.raises(FlowprofileError, match="HOST:PORT"):
        Settings(web=web)


@pytest.mark.parametrize("web", ["0.0.0.0:80", "[::]:80", "192.0.2.1", "127.0.0.1.example", "0:80"])
def test_non_loopback_address_requires_token(web):
    with pytest.raises(FlowprofileError, match="needs a token"):
        Settings(web=web)
    assert Settings(web=web, web_token_env="NAME").web


@pytest.mark.parametrize("token", ["", "\n", "hunter2", "hunter2 " * 4, "hunter2é" * 4])
def test_weak_token_is_rejected_and_not_echoed(tmp_path, token):
    (tmp_path / "token").write_text(token, encoding="utf-8")
    with pytest.raises(FlowprofileError, match="16 to 512") as error_info:
        read_web_token(None, str(tmp_path / "token"))
    assert "hunter2" not in str(error_info.value)


@pytest.mark.slow
def test_port_in_use_fails_startup(open_url):
    settings = Settings(web=urlsplit(open_url).netloc)
    with pytest.raises(FlowprofileError, match=r"cannot listen on .* in use"), Pipeline(settings):
        pass


@pytest.mark.parametrize("path", [*PRIVATE_PATHS, "/api/live", "/api/access", "/static/../metrics"])
@pytest.mark.slow
def test_private_routes_require_token(protected_url, path):
    for authorization in ("", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer é"):
        assert fetch(protected_url, path, Authorization=authorization).status == 401
    assert fetch(protected_url, path).status == 401


@pytest.mark.slow
def test_token_grants_access_for_any_host(protected_url):
    for path in PRIVATE_PATHS[:-1]:
        assert fetch(protected_url, path, Host="cameras.example", **BEARER).status == 200
    with LiveClient(protected_url, protocols=["flowprofile", TOKEN.encode().hex()]) as viewer:
        assert viewer.wait_for_part("door", "live")
    with pytest.raises(WSServerHandshakeError, match="401"):
        LiveClient(protected_url, protocols=["flowprofile", "00"])


@pytest.mark.slow
def test_public_routes_name_no_camera(protected_url):
    for path in ("/", "/static/main.js", "/healthz"):
        response = fetch(protected_url, path)
        assert response.status == 200
        assert b"door" not in response.data


@pytest.mark.slow
def test_token_is_never_logged(protected_url, caplog):
    caplog.set_level(logging.DEBUG)
    fetch(protected_url, f"/api/events?token={TOKEN}", **BEARER)
    with LiveClient(protected_url, protocols=["unknown", TOKEN.encode().hex()]):
        pass
    for line in (f"Authorization : Bearer {TOKEN}", f"Authorization: Bearer {TOKEN}{'x' * 9000}"):
        for first_request in ("", "GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", urlsplit(protected_url).port)) as client:
                client.sendall(
                    f"{first_request}GET / HTTP/1.1\r\nHost: a\r\n{line}\r\n\r\n".encode()
                )
                assert b" 400 " in client.makefile("rb").read()
    server_records = [record for record in caplog.records if record.name != "aiohttp.client"]
    logged = "".join(map(logging.Formatter().format, server_records))
    assert TOKEN[:16] not in logged
    assert TOKEN.encode().hex() not in logged


@pytest.mark.parametrize("host", ["localhost:1", "127.0.0.1", "[::1]:8080"])
@pytest.mark.slow
def test_every_loopback_host_is_accepted(open_url, host):
    assert fetch(open_url, "/api/events", Host=host).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8080"},
        {"Host": "127.0.0.1.example"},
        {"Host": "localhost.example", "Origin": "http://localhost.example"},
        {"Host": "0.0.0.0:8080"},
        {"X_Forwarded_For": "192.0.2.1"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ],
)
@pytest.mark.slow
def test_cross_origin_or_non_loopback_request_is_refused(open_url, headers):
    for path in [*PRIVATE_PATHS, "/api/live", "/healthz"]:
        assert fetch(open_url, path, **headers).status == 403


@pytest.mark.slow
def test_websocket_requires_same_origin(open_url):
    with pytest.raises(WSServerHandshakeError, match="403"):
        LiveClient(open_url, origin="https://other.example")
    with LiveClient(open_url, origin=open_url.rstrip("/")) as viewer:
        wait_until(lambda: viewer.request_parts() is not None and viewer.cameras == ["door"])


@pytest.mark.parametrize("path", ["/", "/api/events", "/api/events.csv", "/missing"])
@pytest.mark.slow
def test_every_response_forbids_embedding(open_url, path):
    headers = fetch(open_url, path).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert not any(name.lower().startswith("access-control") for name in headers)


@pytest.mark.parametrize("name", ["..%2Fnode.py", "%2e%2e%2faccess.py", "..", "%00"])
@pytest.mark.slow
def test_only_static_files_are_served(open_url, name):
    assert fetch(open_url, f"/static/{name}").status == 404
