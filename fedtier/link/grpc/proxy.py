"""When a child dials through the HTTP proxy that its environment names."""

import ipaddress
import os

_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # gRPC takes the first that is set, and empty means none


def is_local(address: str) -> bool:
    """Whether HOST:PORT is on this machine. To a proxy, the same address would mean the proxy's machine."""
    host = address.rpartition(":")[0].strip("[]").rstrip(".").lower()
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


def proxy_hint(address: str) -> str:
    """For the message on a failed connection. It names the variable, as the value may hold a password."""
    name = next((name for name in _VARIABLES if name in os.environ), None)
    if name is None or not os.environ[name] or is_local(address):
        return ""
    return f" ({name} is set, and applies unless no_proxy lists the host; to dial directly, set grpc_proxy empty)"
