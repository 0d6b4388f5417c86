"""Downloads for FFmpeg's HLS demuxer, without the segments that were read before."""

import base64
import hashlib
import io
import logging
import re
from collections import deque
from contextlib import closing
from urllib.parse import urljoin

import av

from . import timeouts
from .http_client import HttpBody, HttpClient, HttpStatusError
from .source import LoginError, SourceError

log = logging.getLogger(__name__)

PLAYLIST_SIGNATURE = b"#EXTM3U"
MAX_DOWNLOAD_BYTES = 256 << 20
MAX_HISTORY_LENGTH = 256  # segments; FFmpeg reopens a live playlist three from its end
ENCRYPTED_PREFIX = "crypto+"
URI = re.compile(r'^(?!#)\S.*?(?=\s*$)|(?<=URI=")[^"\n]+', re.MULTILINE)
MEDIA_SEQUENCE = re.compile(r"#EXT-X-MEDIA-SEQUENCE:\s*(\d{1,20})")
END_TAG = "#EXT-X-ENDLIST"


class StreamHistory:
    """What earlier connections to one HTTP source have read.

    Attributes:
        is_live: it has been a live stream, so it is never taken for a recording.
        segment_hashes: of the latest HLS segments' names and contents.
    """

    def __init__(self) -> None:
        self.is_live = False
        self.segment_hashes: deque[bytes] = deque(maxlen=MAX_HISTORY_LENGTH)


class HlsLoader:
    """Serves the `io_open` calls of one connection. A segment in `history` is served empty.

    It never raises, which PyAV handles badly: it serves empty files from the first `error` on.
    """

    def __init__(self, client: HttpClient, body: HttpBody, history: StreamHistory) -> None:
        self._client, self._history = client, history
        self.url = client.url
        self._first_body: HttpBody | None = body
        self._segment_urls: dict[str, set[str]] = {}  # by playlist URL
        self._sequence_ends: dict[str, int] = {}  # by playlist URL
        self._new_hashes: list[bytes] = []  # not yet in `history`
        self._is_open = self._has_new_segment = False
        self._skip_reason: SourceError | None = None
        self.error: SourceError | None = None

    def open_file(self, url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """PyAV's `io_open` callback, for playlists, keys and segments."""
        try:
            return io.BytesIO(b"" if self.error else self._load_file(url, options))
        except SourceError as error:
            # Object stores answer 403 for a missing file.
            is_unavailable = isinstance(error, HttpStatusError | LoginError)
            if is_unavailable and self._is_segment(url):
                log.warning("%s: an HLS segment is missing, and is skipped", self._client.source)
                self._skip_reason = error
            elif isinstance(error, HttpStatusError) and not self._is_open:
                self._skip_reason = error  # another variant may work
            else:
                self.error = error
        return io.BytesIO()

    def confirm_open(self) -> None:
        """Call once the container is open. After a failed open, its segments count as unread."""
        self._is_open = True
        self._history.segment_hashes.extend(self._new_hashes)

    def raise_error(self) -> None:
        """Raise the reason why the demuxer ran out of data, if that is known."""
        if error := self.error or (None if self._has_new_segment else self._skip_reason):
            raise error

    def close(self) -> None:
        if self._first_body:
            self._first_body.close()

    def _is_segment(self, url: str) -> bool:
        plain_url = url.removeprefix(ENCRYPTED_PREFIX)
        return any(plain_url in urls for urls in self._segment_urls.values())

    def _load_file(self, url: str, options: dict[str, str]) -> bytes:
        data, final_url = self._download_file(url.removeprefix(ENCRYPTED_PREFIX), options)
        if self.error:  # cancelled during the download
            return b""
        if is_playlist(data):
            return self._rewrite_playlist(
                url, final_url, data.decode("utf-8-sig", "replace")
            ).encode()
        if self._history.is_live and self._is_segment(url):
            # A restarted encoder reuses names, and a new session changes the query.
            name = url.partition("?")[0].rpartition("/")[2]
            segment_hash = hashlib.sha256(name.encode() + data).digest()
            if segment_hash in self._history.segment_hashes:
                message = f"{self._client.source}: the playlist has no new segments"
                self._skip_reason = SourceError(message)
                return b""
            (self._history.segment_hashes if self._is_open else self._new_hashes).append(
                segment_hash
            )
        self._has_new_segment |= self._is_segment(url)
        return self._decrypt_segment(data, options) if url.startswith(ENCRYPTED_PREFIX) else data

    def _download_file(self, url: str, options: dict[str, str]) -> tuple[bytes, str]:
        """The data, and the URL after redirects."""
        start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        headers = {"Range": f"bytes={start}-{end - 1}"} if end else {}
        body, self._first_body = self._first_body, None
        body = body or self._client.open_url(url, timeouts.SEGMENT_TIMEOUT_S, headers)
        with closing(body):
            data = body.peek(MAX_DOWNLOAD_BYTES)
        body.raise_error()
        if not body.at_end:
            raise SourceError(
                f"{self._client.source}: a segment exceeds {MAX_DOWNLOAD_BYTES} bytes"
            )
        ignored_range = end and len(data) > end - start
        return data[start:end] if ignored_range else data, body.url

    def _rewrite_playlist(self, url: str, final_url: str, text: str) -> str:
        """Make URIs absolute, since FFmpeg is not informed of redirects, and track the sequence."""
        try:
            text = URI.sub(lambda match: urljoin(final_url, match[0]), text)
        except ValueError:
            raise SourceError(f"{self._client.source}: the playlist has an invalid URI") from None
        if "#EXT-X-TARGETDURATION" not in text and "#EXTINF" not in text:  # a list of variants
            return text
        self._history.is_live |= END_TAG not in text
        if self._history.is_live and url not in self._segment_urls:
            text = text.replace(END_TAG, "")  # or FFmpeg would start from the first segment
        segment_urls = [line.strip() for line in text.splitlines() if line.startswith("http")]
        sequence = MEDIA_SEQUENCE.search(text)
        sequence_end = int(sequence[1] if sequence else 0) + len(segment_urls)
        if sequence_end < self._sequence_ends.get(url, 0):  # FFmpeg would wait for the old number
            raise SourceError(f"{self._client.source}: the playlist has restarted")
        self._segment_urls[url], self._sequence_ends[url] = set(segment_urls), sequence_end
        return text

    def _decrypt_segment(self, data: bytes, options: dict[str, str]) -> bytes:
        """AES-128, by FFmpeg's `crypto` protocol."""
        url = f"crypto:data:video/mp2t;base64,{base64.b64encode(data).decode()}"
        key_options = {name: options.get(name, "") for name in ("key", "iv")}
        try:
            with av.open(url, "r", "data", container_options=key_options) as container:
                return b"".join(map(bytes, container.demux()))
        except av.FFmpegError:
            raise SourceError(f"{self._client.source}: a segment cannot be decrypted") from None


def is_playlist(data: bytes) -> bool:
    return data[:16].removeprefix(b"\xef\xbb\xbf").startswith(PLAYLIST_SIGNATURE)
