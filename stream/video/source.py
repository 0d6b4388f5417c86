"""The location of a video: a file, a directory of images, a network stream or a local camera."""

import copy
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal, Self
from urllib.parse import quote, unquote, unquote_to_bytes

from ..errors import FlowprofileError, describe_descriptor_exhaustion
from ..paths import path_exists
from ..redaction import redact_credentials

SCHEMES = ("rtsp", "rtsps", "http", "https")
RECORDING_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".avi")
GO2RTC_STREAM_PATH = "/api/stream.mp4"
NOT_FOUND_CAUSE = "the server has no stream at this path"

_URL_PATTERN = re.compile(r"\s*([a-z][a-z0-9+]+)://(.*?)\s*", re.DOTALL | re.IGNORECASE)
# A password may contain any character, so it extends to the last @, unless the text after the
# colon has the form port/path?key=.
_LOGIN_PATTERN = re.compile(r"(?:([^:/]*):(?!\d+/[^@]*[?&]\w\w+=)(.*)@|([^:/]*)@)?(.*)", re.DOTALL)
_HOST_PATTERN = re.compile(r"(?:\[.+\]|[^:?]+)(?::(\d{1,5}))?(?:\?|$)")
# FFmpeg limits an RTSP login to 127 bytes, so only characters that it would misparse are encoded.
_SAFE_CHARACTERS = "!\"$&'()*+,;<=>\\^`{|}"


class SourceError(FlowprofileError):
    """A source that cannot be read."""


class LoginError(SourceError):
    """A camera refused the user name or password."""


class Source:
    """The location of a video. Its `str`, `repr` and `name` never contain the password.

    Args:
        location: a path, a URL, or a local camera's number.
        password: for the user that the URL names, as in `rtsp://admin@host/path`.
        ca_file: a PEM file of the certificate authorities to trust, instead of the system's.
    """

    __slots__ = ("_addresses", "_is_endless", "_redacted", "ca_file", "kind")
    kind: Literal["file", "directory", "camera", "url"]

    def __init__(
        self,
        location: str | int | os.PathLike[str],
        *,
        password: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.ca_file = None if ca_file is None else os.fspath(ca_file)
        self._is_endless = False
        text = str(location) if isinstance(location, int) else os.fspath(location)
        if not text:
            raise SourceError("a source must be a file, directory, URL or camera number, not ''")
        url = _URL_PATTERN.fullmatch(text)
        if url and url[1].lower() != "file":
            self.kind = "url"
            self._redacted, self._addresses = _parse_url(url[1].lower(), url[2], password)
            return
        text = os.path.expanduser(unquote(url[2]) if url else text)  # noqa: PTH111
        exists = isinstance(location, str | os.PathLike) and os.path.exists(text)  # noqa: PTH110
        if text.startswith(("/dev/video", "/dev/v4l/")) or (text.isdecimal() and not exists):
            self.kind = "camera"
        else:
            self.kind = "directory" if exists and Path(text).is_dir() else "file"
        self._redacted = text if exists else redact_credentials(text)
        self._addresses = (text,)

    @property
    def live(self) -> bool:
        """Whether it produces frames in real time, so that backpressure cannot slow it."""
        if self.kind != "url":
            return self.kind == "camera"
        path = self._redacted.partition("?")[0].lower()
        return self.is_endless or not (
            path.startswith("http") and path.endswith(RECORDING_SUFFIXES)
        )

    @property
    def is_endless(self) -> bool:
        """Whether it is a URL that is known to serve a live stream, however a response ends."""
        path = self._redacted.partition("?")[0].lower()
        return self._is_endless or (self.kind == "url" and path.endswith(GO2RTC_STREAM_PATH))

    def as_live(self) -> Self:
        """A copy that is `live`, for a URL that names a file and serves an endless stream."""
        source = copy.copy(self)
        source._is_endless = True
        return source

    @property
    def on_disk(self) -> bool:
        """Whether it is a directory or a regular file, whose reads wait for no other process."""
        return self.kind == "directory" or (
            self.kind == "file" and Path(self._addresses[0]).is_file()
        )

    @property
    def name(self) -> str:
        """A default name for the camera, valid in a topic or a file name."""
        if self.kind == "camera":
            name = re.sub(r"^(video)?(?=\d+$)", "camera", PurePosixPath(self._redacted).name)
        elif self.kind == "url":
            host_and_path = self._redacted.partition("://")[2].rpartition("@")[2].partition("?")[0]
            name = re.sub(r"^([^/]*):\d+(?=/|$)", r"\1", host_and_path)
        else:
            path = Path(os.path.abspath(self._redacted))  # noqa: PTH100  (a link keeps its own name)
            name = path.name if self.kind == "directory" else path.stem
        return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "camera"

    def get_addresses(self) -> tuple[str, ...]:
        """Return the paths or URLs to try, including the password.

        There are two if the password may be percent-encoded: `%41` could also mean `A`.
        """
        return self._addresses

    def validate(self) -> None:
        """Raise `SourceError` for any error that is detectable without opening the source."""
        if self.kind == "url":
            scheme, _, host_and_path = self._addresses[0].partition("://")
            if scheme not in SCHEMES:
                raise SourceError(f"{self}: a URL starts with one of {', '.join(SCHEMES)}")
            host = _HOST_PATTERN.match(host_and_path.partition("/")[0].rpartition("@")[2])
            if not host or int(host[1] or 0) > 65535:
                raise SourceError(f"{self}: the URL needs a host, and any port is from 1 to 65535")
            self._check_ca_file()
        elif self.kind != "camera":
            try:
                if not path_exists(self._addresses[0]):
                    raise SourceError(f"{self}: no such file or directory")
            except PermissionError as error:
                raise SourceError(f"{self}: {error.strerror}") from None

    def _check_ca_file(self) -> None:
        if self.ca_file is None:
            return
        import ssl  # imported here to keep --help fast

        try:
            ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            is_malformed = isinstance(error, ssl.SSLError)
            cause = "it contains no PEM certificate" if is_malformed else describe_os_error(error)
            raise SourceError(f"{self}: ca_file {self.ca_file!r}: {cause}") from None

    def __str__(self) -> str:
        text = f"camera {self._redacted}" if self.kind == "camera" else self._redacted
        return text if text.isprintable() else ascii(text)

    def __repr__(self) -> str:
        return f"Source({self._redacted!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self._addresses == other._addresses

    def __hash__(self) -> int:
        return hash(self._addresses)


def create_login_error(source: Source) -> LoginError:
    if "***" not in str(source):
        return LoginError(f"{source}: it requires a login, and was given no password")
    return LoginError(f"{source}: wrong user name or password")


def describe_os_error(error: OSError) -> str:
    """The cause of a failed open. Libraries report a lack of descriptors as various errors."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as probe_error:
        if cause := describe_descriptor_exhaustion(probe_error):
            return cause
    return describe_descriptor_exhaustion(error) or str(error.strerror)


def _parse_url(scheme: str, rest: str, password: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the redacted URL, and one full URL for each interpretation of the password."""
    login = _LOGIN_PATTERN.fullmatch(rest)
    assert login
    user, inline_password, host_and_path = (
        login[1] or login[3],
        login[2],
        login[4].replace(" ", "%20"),
    )
    if password is None and inline_password is None:
        return redact_credentials(f"{scheme}://{rest}"), (f"{scheme}://{rest}".replace(" ", "%20"),)
    if password is None:
        redacted = redact_credentials(f"{scheme}://{rest}")
        may_be_encoded = not re.search(r"[/?#\s]|%(?![0-9a-fA-F]{2})", inline_password)
        raw = os.fsencode(inline_password)
        candidates = list(dict.fromkeys([unquote_to_bytes(raw), raw])) if may_be_encoded else [raw]
    elif user:
        redacted, candidates = (
            redact_credentials(f"{scheme}://{user}:@{host_and_path}"),
            [os.fsencode(password)],
        )
    else:
        raise SourceError(
            f"{redact_credentials(f'{scheme}://{rest}')}: a password needs a user name in the URL, "
            f"as in {scheme}://admin@host/path"
        )
    user = quote(unquote_to_bytes(os.fsencode(user or "")), _SAFE_CHARACTERS)
    return redacted, tuple(
        f"{scheme}://{user}:{quote(p, _SAFE_CHARACTERS)}@{host_and_path}" for p in candidates
    )
