"""Why a child has no connection, in plain words. gRPC gives only a text, which differs between systems."""

import re

# A parent's TLS layer closes the connection with no alert. The error's text depends on what the child was doing.
CLOSED = re.compile("Socket closed|Connection reset|Broken pipe|End of TCP stream|Handshake (read|write) failed")
_CAUSES = {
    "not yet valid|certificate has expired|CERTIFICATE_EXPIRED": (
        "a certificate is outside its time, so it needs renewing or a clock is wrong"
    ),
    "HTTP proxy": "the HTTP proxy did not pass the connection on",
    "Connection refused|actively refused": (
        "nothing listens at that address. The parent has not started yet, or the port is wrong"
    ),
    "errors resolving|DNS resolution failed|address lookup failed": (
        "its host name cannot be looked up. Check the name, and this machine's network"
    ),
    "No route to host|unreachable": "this machine has no route to that host. Check the address and the network",
    "timed out|Timeout occurred": "it does not answer. The host is down, or a firewall drops the packets",
    "Hostname Verification|not in peer certificate": (
        "its certificate is not for that host name or address. Dial one that it was enrolled with, or add this one "
        "with `fedtier enrol` and --host or --server-host"
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate is not that of a parent in this node's fleet. Check the address, and that both were enrolled "
        "in the same FLEET"
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS. The parent runs with --insecure, or another program has that port",
    "Failed parsing HTTP/2|http1.x server": "another program has that port",
}
_PREAMBLE = re.compile(r"^failed to connect to all addresses; last error: \w+: (ipv[46]:\S+: )?")


def cause_of(details: str, *, welcomed: bool) -> str:
    """`welcomed`: the parent had accepted the connection. A text that is not known is only shortened."""
    if cause := next((cause for sign, cause in _CAUSES.items() if re.search(sign, details, re.IGNORECASE)), None):
        return cause
    if not CLOSED.search(details):
        return _PREAMBLE.sub("", details)
    if welcomed:
        return "the connection broke. The parent has stopped, or the link has dropped"
    return "it closed the connection without a reason, as a parent with TLS does to a child with --insecure"
