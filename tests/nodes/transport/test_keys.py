"""CURVE key files."""

import pytest
import zmq
import zmq.auth

from flowprofile.nodes.transport.keys import load_client_key, load_server_keys, make_keys
from flowprofile.stream import FlowprofileError


def test_keys_match_and_are_zeromq_certificates(tmp_path):
    (key_path,) = make_keys(tmp_path / "keys", ["laptop"])
    server, client = load_server_keys(tmp_path / "keys"), load_client_key(key_path)
    assert client.server == server.public == zmq.curve_public(server.secret)
    assert server.allowed == {client.public} == {zmq.curve_public(client.secret)}
    assert zmq.auth.load_certificate(key_path) == (client.public, client.secret)
    assert [path.stat().st_mode & 0o777 for path in key_path.parent.glob("*_secret")] == [0o600] * 2


def test_adds_clients_without_replacing_keys(tmp_path):
    make_keys(tmp_path, ["a"])[0].unlink()  # moved to its subscriber
    before = load_server_keys(tmp_path)
    for names in (["b", "a"], ["server"], ["../b"]):
        with pytest.raises(FlowprofileError):
            make_keys(tmp_path, names)
        assert load_server_keys(tmp_path) == before
    (key_path,) = make_keys(tmp_path, ["b"])
    allowed = before.allowed | {load_client_key(key_path).public}
    assert load_server_keys(tmp_path) == before._replace(allowed=allowed)


def test_error_names_invalid_key_file(tmp_path):
    make_keys(tmp_path, ["a"])
    for name in ("allowed/a.key", "server.key_secret", "absent"):
        with pytest.raises(FlowprofileError, match=name):
            load_client_key(tmp_path / name)
    (tmp_path / "allowed/a.key").unlink()
    with pytest.raises(FlowprofileError, match="lists no client"):
        load_server_keys(tmp_path)


@pytest.mark.parametrize(
    "content", ["", "public-key", 'public-key = "short"', f'public-key = "{"~" * 40}"']
)
@pytest.mark.parametrize("name", ["server.key_secret", "allowed/a.key"])
def test_error_names_corrupt_server_certificate(tmp_path, name, content):
    make_keys(tmp_path, ["a"])
    (tmp_path / name).write_text(content)
    with pytest.raises(FlowprofileError, match=f"{name} holds no valid public key"):
        load_server_keys(tmp_path)
