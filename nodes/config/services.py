"""The options of the MQTT client and the dashboard, parsed without the network or their extras."""

import platform
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from flowprofile.nodes.core.addresses import (
    LOOPBACK_HOST,
    MAX_PORT,
    Address,
    PortRangeError,
    parse_address,
)
from flowprofile.nodes.core.errors import SettingsError

from .validators import read_password, sanitize_name

DEFAULT_MQTT_PORTS = {"mqtt": 1883, "mqtts": 8883}  # by URL scheme
MAX_TOPIC_PREFIX_LENGTH = 200  # characters
DEFAULT_WEB_PORT = 8080
DEFAULT_WEB_ADDRESS = f"{LOOPBACK_HOST}:{DEFAULT_WEB_PORT}"
TOKEN_COMMAND = "openssl rand -hex 16"

# The credentials extend to the last @, so that a password needs no percent-encoding.
_BROKER_URL = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:(?P<user>[^:/]*)(?::(?(scheme)|(?!/))(?P<password>.*))?@)?"
    r"(?P<address>[^/@]+)/?"
)


@dataclass(frozen=True)
class BrokerOptions:
    """The parts of the `mqtt` URL. `str` gives only HOST:PORT."""

    host: str
    port: int
    tls: bool
    user: str
    password: str = field(repr=False)

    def __str__(self) -> str:
        return str(Address(self.host, self.port))


def parse_broker_url(url: str) -> BrokerOptions:
    """Parse the `mqtt` setting. Errors omit `url`, which may contain a password."""
    syntax_error = "mqtt is a URL such as mqtt://USER@HOST:1883, or mqtts:// for TLS"
    port_error = f"mqtt: a port is a number from 1 to {MAX_PORT}"
    match = _BROKER_URL.fullmatch(url.strip())
    if not match or (scheme := (match["scheme"] or "mqtt").lower()) not in DEFAULT_MQTT_PORTS:
        raise SettingsError(syntax_error)
    try:
        host, port = parse_address(match["address"], default_port=DEFAULT_MQTT_PORTS[scheme])
    except ValueError as error:
        message = port_error if isinstance(error, PortRangeError) else syntax_error
        raise SettingsError(message) from None
    if port == 0:
        raise SettingsError(port_error)
    user, password = (unquote(match[part] or "") for part in ("user", "password"))
    return BrokerOptions(host, port, scheme == "mqtts", user, password)


def parse_topic_prefix(text: str, name: str) -> str:
    """Strip the slashes around an MQTT topic prefix. `name` is the setting, for the error."""
    prefix = text.strip().strip("/")
    pattern = rf"(?!\$)[^+#]{{1,{MAX_TOPIC_PREFIX_LENGTH}}}"
    if not re.fullmatch(pattern, prefix) or not prefix.isprintable():
        raise SettingsError(
            f"{name} is 1 to {MAX_TOPIC_PREFIX_LENGTH} printable characters, "
            "with no + or # and no $ in front"
        )
    return prefix


def get_default_mqtt_name(label: str) -> str:
    """Return HOSTNAME-LABEL, where `label` distinguishes the runs on one host."""
    return sanitize_name(f"{platform.node().partition('.')[0]}-{label}".strip("-"))


def parse_web_address(text: str) -> Address:
    """Parse HOST:PORT, HOST, :PORT or PORT. The default host, and "localhost", is 127.0.0.1."""
    try:
        if not text.isascii():
            raise ValueError
        host, port = parse_address(
            f":{text}" if text.isdecimal() else text.lower(),
            default_host=LOOPBACK_HOST,
            default_port=DEFAULT_WEB_PORT,
        )
    except ValueError:
        raise SettingsError(f"web is HOST:PORT or a port, such as {DEFAULT_WEB_ADDRESS}") from None
    return Address(LOOPBACK_HOST if host == "localhost" else host, port)


def normalize_web_setting(
    web: bool | int | str | None, token_variable: str | None, token_file: str | None
) -> str | None:
    """Return the `web` setting as HOST:PORT, or None if the dashboard is off."""
    if token_variable and token_file:
        raise SettingsError("give web_token_env or web_token_file, not both")
    text = str(web).strip().lower()
    if web is None or text in ("false", "off"):
        return None
    address = parse_web_address(DEFAULT_WEB_ADDRESS if text in ("true", "on") else text)
    if not (address.is_loopback or token_variable or token_file):
        raise SettingsError(
            f"other machines can reach {address}, so the dashboard needs a token: save the output "
            f"of `{TOKEN_COMMAND}`, and give web_token_file or web_token_env"
        )
    return str(address)


def read_web_token(variable: str | None, file: str | None) -> str | None:
    """Read and validate the token from `web_token_env` or `web_token_file`, if either is set."""
    token = read_password(variable, file, key="web_token")
    if token is not None and not re.fullmatch(r"[!-~]{16,512}", token := token.strip()):
        raise SettingsError(
            "the dashboard's token needs 16 to 512 ASCII characters and no spaces, such as the "
            f"output of `{TOKEN_COMMAND}`"
        )
    return token
