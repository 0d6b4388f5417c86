"""The HOST:PORT syntax of the dashboard, the MQTT broker, ZeroMQ endpoints and the Ray head."""

import ipaddress
import re
from typing import NamedTuple

LOOPBACK_HOST = "127.0.0.1"
MAX_PORT = 65535

_HOST_PORT = re.compile(
    r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.*-]*))(?::(?P<port>[0-9]{1,5}|\*))?"
)


class PortRangeError(ValueError):
    """A well-formed address whose port is above `MAX_PORT`."""


class Address(NamedTuple):
    """A host name or IP address, without brackets, and a TCP port. Port 0 means any free port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback IP address. Host names are not resolved, and give False."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def parse_address(
    text: str,
    *,
    default_host: str | None = None,
    default_port: int | None = None,
    allow_wildcard: bool = False,
) -> Address:
    """Parse `HOST:PORT` or `[IPV6]:PORT`. A part may be omitted only if it has a default.

    Args:
        allow_wildcard: accept ZeroMQ's `*` in the host, and as the port, where it becomes 0.

    Raises:
        ValueError: `text` is malformed. The message omits `text`, which may contain a password.
        PortRangeError: the port is above `MAX_PORT`. It is a `ValueError`.
    """
    match = _HOST_PORT.fullmatch(text)
    if not match or ("*" in text and not allow_wildcard):
        raise ValueError("the address is not of the form HOST:PORT")
    host = match["ipv6"] or match["host"] or default_host
    port = int(match["port"].replace("*", "0")) if match["port"] else default_port
    if host is None or port is None:
        raise ValueError(f"the address has no {'host' if host is None else 'port'}")
    if port > MAX_PORT:
        raise PortRangeError(f"port {port} is above {MAX_PORT}")
    return Address(host, port)
