"""Access control: requests need loopback or the token, and cross-origin requests are refused.

There is no cookie, since a browser would send it to every other server on the same host. The page
stores the token and sends it with each request.
"""

import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from flowprofile.nodes.config.services import parse_web_address
from flowprofile.nodes.core.errors import SettingsError

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
PUBLIC_ROUTES = ("page", "static", "health")  # these reveal no camera data
PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def create_auth_middleware(token: str | None) -> Middleware:
    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.name
        if _is_cross_origin(request) and route != "page":  # a link to the page is harmless
            raise web.HTTPForbidden(text="Another site's page may not use the dashboard.")
        if token is None and not _is_loopback_request(request):
            raise web.HTTPForbidden(text="With no token set, the dashboard is only on localhost.")
        if token and route not in PUBLIC_ROUTES and not _has_valid_token(request, token):
            raise web.HTTPUnauthorized(
                text="This needs the dashboard's token.", headers={"WWW-Authenticate": "Bearer"}
            )
        return await handler(request)

    return check_access


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)


def _is_cross_origin(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != request.headers.get("Host"):
        return True
    return request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")


def _is_loopback_request(request: web.Request) -> bool:
    """False for a host name, which DNS rebinding may have pointed here, and through a proxy."""
    host = request.headers.get("Host")
    if not host or any(name in request.headers for name in PROXY_HEADERS):
        return False
    try:
        return parse_web_address(host).is_loopback
    except SettingsError:
        return False


def _has_valid_token(request: web.Request, token: str) -> bool:
    """A page cannot set a WebSocket's headers, so there the token is a hex subprotocol."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return _compare_secret(bearer.strip(), token)
    last_protocol = request.headers.get("Sec-WebSocket-Protocol", "").rpartition(",")[2]
    return _compare_secret(last_protocol.strip(), token.encode().hex())


def _compare_secret(candidate: str, secret: str) -> bool:
    return candidate.isascii() and hmac.compare_digest(candidate, secret)
