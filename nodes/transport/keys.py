"""CURVE keys on disk, as ZeroMQ certificates.

server.key_secret    the server's key pair
allowed/NAME.key     the public key of a client that may connect
NAME.key_secret      that client's key pair, and a `server-key` line with the server's public key
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import zmq
import zmq.auth
from zmq.utils import z85

from flowprofile.nodes.config.validators import check_name
from flowprofile.nodes.core.filesystem import write_atomic
from flowprofile.stream.errors import InputError

SERVER_FILE_NAME = "server.key_secret"
MAX_CERTIFICATE_BYTES = 4096
_KEY_LINE = re.compile(rb'^\s*(\w+)-key\s*=\s*"(.{40})"', re.MULTILINE)


class ServerKeys(NamedTuple):
    public: bytes
    secret: bytes
    allowed: frozenset[bytes]  # the clients' public keys


class ClientKey(NamedTuple):
    public: bytes
    secret: bytes
    server: bytes  # the server's public key


def make_keys(
    directory: str | os.PathLike[str], clients: Iterable[str] = ("client",)
) -> list[Path]:
    """Add a key pair for each of `clients` to `directory`, and the server's if it has none yet.

    Returns each client's NAME.key_secret. No existing key is replaced.
    """
    directory = Path(directory)
    server_path = directory / SERVER_FILE_NAME
    client_paths = {name: directory / f"{check_name(name)}.key_secret" for name in clients}
    for name, path in client_paths.items():
        if path.name.casefold() == SERVER_FILE_NAME:
            raise InputError(f"{name!r} is the publisher's own key; give the client another name")
        if path.exists() or (directory / "allowed" / f"{name}.key").exists():
            raise InputError(
                f"{directory} already has a key for {name!r}; give a new client's name"
            )
    if not server_path.exists():
        public, secret = zmq.curve_keypair()
        _write_certificate(server_path, public=public, secret=secret)
    server_public, _ = _load_certificate(server_path)
    for name, path in client_paths.items():
        public, secret = zmq.curve_keypair()
        _write_certificate(path, public=public, secret=secret, server=server_public)
        _write_certificate(directory / "allowed" / f"{name}.key", public=public)
    return list(client_paths.values())


def load_server_keys(directory: str | os.PathLike[str]) -> ServerKeys:
    """Load the server's key pair and its allowed clients from a directory of `make_keys`."""
    directory = Path(directory).expanduser()
    server_path, allowed_directory = directory / SERVER_FILE_NAME, directory / "allowed"
    public, secret = _load_certificate(server_path)
    secret = _validate_key(secret, "secret", server_path)
    # Unlike `zmq.auth.load_certificates`, `iterdir` raises for an unreadable directory.
    paths = allowed_directory.iterdir() if allowed_directory.is_dir() else ()
    allowed = frozenset(_load_certificate(path)[0] for path in paths if path.match("[!.]*.key"))
    if not allowed:
        raise InputError(f"{allowed_directory} lists no client; add one with flowprofile keys")
    return ServerKeys(public, secret, allowed)


def load_client_key(path: str | os.PathLike[str]) -> ClientKey:
    """Load a client's NAME.key_secret. `zmq.auth` does not return its `server-key` line."""
    path = Path(path).expanduser()
    with _translate_read_error(path), path.open("rb") as file:
        keys = dict(_KEY_LINE.findall(file.read(MAX_CERTIFICATE_BYTES)))
    hint = "; a client uses its own NAME.key_secret"
    return ClientKey(
        *(_validate_key(keys.get(role.encode()), role, path, hint) for role in ClientKey._fields)
    )


def _write_certificate(path: Path, **keys: bytes) -> None:
    """Unlike `zmq.auth.create_certificates`, this keeps secrets at mode 600 and never replaces."""
    lines = [f'    {role}-key = "{key.decode()}"\n' for role, key in keys.items()]
    mode = 0o600 if "secret" in keys else 0o666
    write_atomic(path, "".join(["curve\n", *lines]).encode(), mode=mode)


def _load_certificate(path: Path) -> tuple[bytes, bytes | None]:
    """Return the validated public key, and the secret key if there is one."""
    public: bytes | None
    with _translate_read_error(path):
        path.stat()  # `load_certificate` reports a missing file without an errno
        try:
            public, secret = zmq.auth.load_certificate(path)
        except ValueError, IndexError:
            public = secret = None
    return _validate_key(public, "public", path), secret


def _validate_key(key: bytes | None, role: str, path: Path, hint: str = "") -> bytes:
    """Return `key` if it is 32 bytes in Z85 encoding."""
    try:
        if key and len(z85.decode(key)) == 32:
            return key
    except ValueError, KeyError, struct.error:
        pass
    raise InputError(f"{path} holds no valid {role} key{hint}")


@contextmanager
def _translate_read_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; flowprofile keys makes key files") from None
