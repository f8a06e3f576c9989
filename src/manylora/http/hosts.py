"""Which names a keyless server on loopback answers to.

A web page can point its own name at 127.0.0.1, and its browser then lets it read the server. Such
a request still has the page's name as its `Host`.
"""

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

_LOCAL_ENDINGS = (".localhost", ".internal")
"""No one can register a name under these. Docker calls its host `host.docker.internal`."""


class AllowedHosts:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_name_in(name) for name in ("localhost", socket.gethostname(), *names)}

    def __contains__(self, host_header: str) -> bool:
        name = _name_in(host_header)
        if "*" in self._names or name in self._names or name.endswith(_LOCAL_ENDINGS):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _name_in(host: str) -> str:
    """Drop the port, and any scheme."""
    try:
        name = urlsplit(host if "://" in host else f"//{host}").hostname or host
    except ValueError:
        return host
    return name.removesuffix(".")
