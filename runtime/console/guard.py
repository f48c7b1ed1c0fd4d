"""Who may use the console."""

import ipaddress
import os
import secrets
import socket
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """On loopback the user who started it needs no token. Everyone else does, since the page shows frames."""

    def __init__(self, address: str) -> None:
        self.on_loopback = ipaddress.ip_address(address).is_loopback
        self.token = secrets.token_urlsafe(24)

    def intercept(self, request: Request) -> Response | None:
        """A refusal, the trade of a token for a cookie, or None to let the request through."""
        host = request.headers.get("host", "")
        has_port = ":" in host and not host.endswith("]")  # a bare IPv6 address has colons too
        name, _, port = host.rpartition(":") if has_port else (host, "", "80")
        cookie = (
            f"roadscene_token_{port if port.isdecimal() else 80}"  # a browser sends a host's cookies to all its ports
        )
        if not self._is_own(name):
            return PlainTextResponse("Open the console by its address, not by another host name.", 403)
        followed_link = request.method == "GET" and request.url.path == "/"
        from_another_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        from_another_origin = request.headers.get("origin", f"http://{host}") != f"http://{host}"
        if from_another_origin or (from_another_site and not followed_link):
            return PlainTextResponse("The console takes no request from another origin.", 403)
        if followed_link and self._is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303)
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        if self._is_token(request.cookies.get(cookie)) or (self.on_loopback and _peer_uid(request) in (0, os.getuid())):
            return None
        return PlainTextResponse("Open the address that `roadscene console` printed, with its token.", 401)

    def _is_own(self, name: str) -> bool:
        try:
            return ipaddress.ip_address(name.strip("[]")).is_loopback or not self.on_loopback
        except ValueError:
            own = socket.gethostname().lower()
            return name.lower() in (["localhost"] if self.on_loopback else ["localhost", own, f"{own}.local"])

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), self.token.encode())


def _peer_uid(request: Request) -> int | None:
    """Who owns the other end of a loopback connection. A closed end has no inode, and is listed as root's."""
    (address, port), own_port = request.scope["client"], request.scope["server"][1]
    packed = ipaddress.ip_address(address).packed
    words = "".join(packed[at : at + 4][::-1].hex() for at in range(0, len(packed), 4)).upper()
    for line in Path("/proc/net/tcp6" if len(packed) > 4 else "/proc/net/tcp").read_text().splitlines()[1:]:
        _, local, remote, *_, uid, _, inode = line.split()[:10]
        if local == f"{words}:{port:04X}" and remote.endswith(f":{own_port:04X}") and inode != "0":
            return int(uid)
    return None
