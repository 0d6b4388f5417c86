"""HTTP requests and TLS verification for a source.

FFmpeg's own client hides the response headers, and does not pass `ca_file` on to HLS segments.
"""

import base64
import hashlib
import re
import secrets
import ssl
import string
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote_to_bytes, urlsplit

from .source import (
    NOT_FOUND_CAUSE,
    LoginError,
    Source,
    SourceError,
    create_login_error,
    describe_os_error,
)

CHUNK_SIZE = 1 << 16
PLACEHOLDER_LENGTH = 2**31 - 1  # some cameras give an endless stream at least this Content-Length
DIGEST_ALGORITHMS = {"MD5": "md5", "SHA-256": "sha256", "SHA-512-256": "sha512_256"}
NETWORK_ERRORS = (OSError, HTTPException, ValueError, zlib.error)
MAX_CHALLENGE_COUNT = 4  # for one request, with its redirects
DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}
URL_PARTS = re.compile(r"(?:([^:/]*)://)?(?:([^/?]*)@)?([^/?]*)(.*)", re.DOTALL)
# For a Python whose OpenSSL was built with another prefix.
SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
DEFAULT_TLS_PORTS = {"https": 443, "rtsps": 322}
# By OpenSSL's X509_V_ERR code.
CERTIFICATE_ERRORS = {
    9: "is not yet valid: check the clocks",
    10: "has expired",
    18: "is self-signed: to trust it, set ca_file to a copy of it",
    **dict.fromkeys((2, 19, 20, 21), "is from an unknown authority: to trust that, set ca_file"),
    **dict.fromkeys((62, 64), "is for another host name than the URL's"),
}


class HttpStatusError(SourceError):
    """The server answered with an error status, other than 401 and 403."""


class HttpBody:
    """A response's body, as a file object that FFmpeg can read.

    A read never raises, which PyAV handles badly: it returns no data and sets `error`.

    Attributes:
        url: the URL after redirects.
        length: the size in bytes, or None for a stream.
        is_download: the headers offer byte ranges or name an attachment.
        get_timeout_s: gives the timeout of each read.
    """

    def __init__(self, source: Source, response: Any, timeout_s: float) -> None:
        self._source, self._response = source, response
        self.url: str = response.url
        self.content_type: str = response.headers.get_content_type()
        is_placeholder = (response.length or 0) >= PLACEHOLDER_LENGTH
        if self.content_type.startswith("multipart/") or (
            is_placeholder and "bytes" not in response.headers.get("Accept-Ranges", "")
        ):
            response.length = None
        is_gzip = response.headers.get("Content-Encoding", "").lower() == "gzip"
        self._decompressor = zlib.decompressobj(zlib.MAX_WBITS | 16) if is_gzip else None
        self.length: int | None = None if is_gzip else response.length
        self.is_download = "bytes" in response.headers.get("Accept-Ranges", "") or (
            response.headers.get_content_disposition() == "attachment"
        )
        self.get_timeout_s: Callable[[], float] = lambda: timeout_s
        self.error: SourceError | None = None
        self.at_end = False
        self._buffer = bytearray()

    def peek(self, size: int, *, duration_s: float | None = None) -> bytes:
        """The next `size` bytes, unconsumed. Fewer at the end, or after `duration_s` of reading."""
        started_s = time.monotonic()
        while len(self._buffer) < size and not self.at_end:
            self._receive_chunk()
            if duration_s is not None and time.monotonic() - started_s >= duration_s:
                break
        return bytes(self._buffer[:size])

    def read(self, size: int = CHUNK_SIZE, /) -> bytes:
        """Up to `size` bytes, as soon as any have arrived."""
        while not self._buffer and not self.at_end:
            self._receive_chunk()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def raise_error(self) -> None:
        """Raise the error that ended the body, if there was one."""
        if self.error:
            raise self.error

    def close(self) -> None:
        self._response.close()

    def _receive_chunk(self) -> None:
        chunk = b""
        try:
            if (timeout_s := self.get_timeout_s()) <= 0:
                raise TimeoutError
            if not self._response.isclosed():
                self._response.connection_socket.settimeout(timeout_s)
                chunk = self._response.read1(CHUNK_SIZE)
            self._buffer += self._decompressor.decompress(chunk) if self._decompressor else chunk
        except NETWORK_ERRORS as error:
            self.error = _translate_error(self._source, error)
        self.at_end = not chunk or self.error is not None


class _Authenticator:
    """The logins for one origin, of which the first is in use, and its latest challenge."""

    def __init__(self, logins: list[str]) -> None:
        self.logins = logins  # percent-encoded "user:password"
        self._challenge: str | None = None
        self._nonce_count = 0

    def select_challenge(self, challenges: list[str]) -> None:
        digests = [
            text[start:] for text in challenges if (start := text.lower().find("digest ")) >= 0
        ]
        self._challenge, self._nonce_count = digests[0] if digests else "Basic", 0

    def authorize_request(self, http_request: request.Request) -> None:
        if not self._challenge:
            return
        user, _, password = map(unquote_to_bytes, self.logins[0].partition(":"))
        if self._challenge == "Basic":
            value = "Basic " + base64.b64encode(user + b":" + password).decode()
        else:
            self._nonce_count += 1
            target = urlsplit(http_request.full_url)
            uri = (target.path or "/") + (f"?{target.query}" if target.query else "")
            value = _compute_digest(self._challenge, user, password, uri, self._nonce_count)
        http_request.add_unredirected_header("Authorization", value)


class HttpClient:
    """Sends GET requests with redirects, cookies, and Basic or Digest authentication."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.url, origin, _ = _split_login(source.get_addresses()[0])
        logins = [login for url in source.get_addresses() if (login := _split_login(url)[2])]
        self._authenticators = {origin: _Authenticator(logins)} if logins else {}
        self._opener = request.OpenerDirector()  # the default one would also open file: URLs
        for handler in (
            request.ProxyHandler(),
            request.UnknownHandler(),
            request.HTTPCookieProcessor(),
            request.HTTPRedirectHandler(),
            request.HTTPErrorProcessor(),
            request.HTTPDefaultErrorHandler(),
            _TransportHandler(source.ca_file, self._authorize_request),
        ):
            self._opener.add_handler(handler)

    def open_url(
        self, url: str, timeout_s: float, headers: dict[str, str] | None = None
    ) -> HttpBody:
        """Send a request. Raises a `SourceError` that has no password in its chain of causes."""
        headers = {"User-Agent": "flowprofile", "Accept": "*/*"} | (headers or {})
        quoted_url = quote(url, string.punctuation, errors="surrogateescape")
        challenged: list[_Authenticator] = []  # a redirect can lead to a second one
        while True:
            try:
                response = self._opener.open(
                    request.Request(quoted_url, None, headers), None, timeout_s
                )
                return HttpBody(self.source, response, timeout_s)
            except NETWORK_ERRORS as error:
                failure = _translate_error(self.source, error)
                if not isinstance(error, HTTPError):
                    break
                error.close()
                if not isinstance(failure, LoginError) or len(challenged) >= MAX_CHALLENGE_COUNT:
                    break
                if not (authenticator := self._find_authenticator(error.url)):
                    break
                if authenticator in challenged and len(authenticator.logins) > 1:
                    del authenticator.logins[0]
                elif authenticator in challenged or error.code == HTTPStatus.FORBIDDEN:
                    break
                authenticator.select_challenge(error.headers.get_all("WWW-Authenticate", []))
                challenged.append(authenticator)
        raise failure

    def _find_authenticator(self, url: str) -> _Authenticator | None:
        """A login is valid for its own origin. The source's also follows an upgrade to TLS."""
        source_url, target_url = urlsplit(self.url), urlsplit(url)
        is_upgrade = (source_url.scheme, target_url.scheme) == ("http", "https")
        authenticator = self._authenticators.get(_split_login(url)[1])
        if not authenticator and is_upgrade and source_url.hostname == target_url.hostname:
            return self._authenticators.get(_split_login(self.url)[1])
        return authenticator

    def _authorize_request(self, http_request: request.Request) -> None:
        url, origin, login = _split_login(http_request.full_url)
        if login:  # from a redirect or a playlist; urllib would resolve it as part of the host name
            http_request.full_url = url
            self._authenticators.setdefault(origin, _Authenticator([login]))
        if authenticator := self._find_authenticator(url):
            authenticator.authorize_request(http_request)


class _Response(HTTPResponse):
    """Keeps its socket, so that the timeout can change between reads."""

    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.connection_socket = sock


class _HttpConnection(HTTPConnection):
    response_class = _Response


class _HttpsConnection(HTTPSConnection):
    response_class = _Response


class _TransportHandler(request.AbstractHTTPHandler):
    def __init__(self, ca_file: str | None, authorize: Callable[[request.Request], None]) -> None:
        super().__init__()
        self._ca_file, self._authorize = ca_file, authorize

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return create_tls_context(self._ca_file)

    def http_request(self, http_request: request.Request) -> request.Request:
        self._authorize(http_request)
        return self.do_request_(http_request)

    https_request = http_request

    def http_open(self, http_request: request.Request) -> HTTPResponse:
        return self.do_open(_HttpConnection, http_request)

    def https_open(self, http_request: request.Request) -> HTTPResponse:
        return self.do_open(_HttpsConnection, http_request, context=self._tls_context)


def _split_login(url: str) -> tuple[str, str, str | None]:
    """`url` without its login, its origin (scheme, host and port), and the login."""
    match = URL_PARTS.fullmatch(url)
    assert match
    scheme, login, host, path = match.groups("")
    origin = f"{scheme}://{host}".lower().removesuffix(DEFAULT_PORT_SUFFIXES.get(scheme, ""))
    return f"{scheme}://{host}{path}", origin, login or None


def _compute_digest(challenge: str, user: bytes, password: bytes, uri: str, count: int) -> str:
    """The Authorization header of RFC 7616. urllib's handler tries a wrong password six times."""
    items = [item for item in request.parse_http_list(challenge[len("Digest ") :]) if "=" in item]
    fields = {key.lower(): value for key, value in request.parse_keqv_list(items).items()}
    algorithm = fields.get("algorithm", "MD5").upper()
    hash_name = DIGEST_ALGORITHMS.get(algorithm.removesuffix("-SESS"), "md5")

    def hash_fields(*values: str) -> str:
        return hashlib.new(hash_name, ":".join(values).encode("latin-1")).hexdigest()

    name, realm, nonce = user.decode("latin-1"), fields.get("realm", ""), fields.get("nonce", "")
    client_nonce, nonce_count = secrets.token_hex(8), f"{count:08x}"
    secret = hash_fields(name, realm, password.decode("latin-1"))
    if algorithm.endswith("-SESS"):
        secret = hash_fields(secret, nonce, client_nonce)
    protection = (nonce_count, client_nonce, "auth") if "qop" in fields else ()
    response = hash_fields(secret, nonce, *protection, hash_fields("GET", uri))
    header = f'Digest username="{name}", realm="{realm}", nonce="{nonce}", uri="{uri}"'
    header += f', response="{response}"'
    if "algorithm" in fields:
        header += f", algorithm={fields['algorithm']}"
    if "opaque" in fields:
        header += f', opaque="{fields["opaque"]}"'
    return header + (f', qop=auth, nc={nonce_count}, cnonce="{client_nonce}"' if protection else "")


def _translate_error(source: Source, error: BaseException) -> SourceError:
    """Never uses the text of `error`, which can hold the URL and a password in its query."""
    if isinstance(error, HTTPError):
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return create_login_error(source)
        if error.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            return HttpStatusError(f"{source}: {NOT_FOUND_CAUSE}")
        return HttpStatusError(f"{source}: the server answered with HTTP status {error.code}")
    if isinstance(error, URLError) and isinstance(error.reason, OSError):
        error = error.reason
    cause = "no answer, or one that is not video"
    if isinstance(error, ssl.SSLError):
        cause = describe_tls_error(error)
    elif isinstance(error, TimeoutError):
        cause = "no answer in time"
    elif isinstance(error, OSError) and error.strerror:
        cause = describe_os_error(error)
    return SourceError(f"{source}: {cause}")


def find_system_ca_file() -> str | None:
    """The system's bundle of certificate authorities, or the one that `SSL_CERT_FILE` names."""
    candidates = (ssl.get_default_verify_paths().cafile, *SYSTEM_CA_FILES)
    return next((path for path in candidates if path and Path(path).is_file()), None)


def create_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """A context that trusts only `ca_file`, or else the system's authorities."""
    context = ssl.create_default_context(cafile=ca_file or find_system_ca_file())
    # Cameras' certificates often lack extensions that RFC 5280 requires, and FFmpeg does not.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def describe_tls_error(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        default = f"is not valid: {error.verify_message}"
        return f"the server's certificate {CERTIFICATE_ERRORS.get(error.verify_code, default)}"
    reason = getattr(error, "reason", None) or "connection closed"
    return f"TLS failed ({reason.lower().replace('_', ' ')})"


def diagnose_tls_failure(url: str, ca_file: str | None, timeout_s: float) -> str | None:
    """Repeat the handshake for its cause of failure, since FFmpeg reports each one as EIO."""
    try:
        parts = urlsplit(url)
        if parts.scheme in DEFAULT_TLS_PORTS and parts.hostname:
            port, context = (
                parts.port or DEFAULT_TLS_PORTS[parts.scheme],
                create_tls_context(ca_file),
            )
            connection = HTTPSConnection(parts.hostname, port, timeout=timeout_s, context=context)
            with closing(connection):
                connection.connect()
    except ssl.SSLError as error:
        return describe_tls_error(error)
    except OSError, ValueError, HTTPException:
        pass
    return None
