"""The trust rules, as OpenSSL applies them in handshakes in memory."""

import contextlib
import ssl
from dataclasses import replace

import pytest

from fedtier.link.pki.credentials import identify, load_credentials
from fedtier.link.pki.enrolment import Enrolment, FleetFolder, enrol


def members(root):
    hosts = ["gate.example", "192.0.2.7"]
    enrol(root / "fleet", Enrolment(["north"], "edge", root, hosts=hosts, server_hosts=["hub.example"]))
    enrol(root / "fleet", Enrolment(["pi"], "client", root))
    return {
        "server": FleetFolder(root / "fleet").server_credentials(),
        "north": load_credentials(root / "north", "edge"),
        "pi": load_credentials(root / "pi", "client"),
    }


@pytest.fixture
def ours(tmp_path):
    return members(tmp_path / "ours")


@pytest.fixture
def handshake(tmp_path):
    def end(protocol, own, trusted):
        (tmp_path / "own.pem").write_bytes(own.key + own.certificate)
        context = ssl.SSLContext(protocol)
        context.load_cert_chain(tmp_path / "own.pem")
        context.load_verify_locations(cadata=trusted.decode())
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def shake(child, parent, host="localhost"):
        """The names that the child and the parent see."""
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        sides = (
            end(ssl.PROTOCOL_TLS_CLIENT, child, child.parents).wrap_bio(down, up, server_hostname=host),
            end(ssl.PROTOCOL_TLS_SERVER, parent, parent.children).wrap_bio(up, down, server_side=True),
        )
        for side in sides * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return tuple(identify(ssl.DER_cert_to_PEM_cert(side.getpeercert(True)).encode()).name for side in sides)

    return shake


@pytest.mark.parametrize(
    ("child", "parent", "hosts"),
    [
        ("north", "server", ["server", "hub.example"]),
        ("pi", "server", ["server", "hub.example"]),
        ("pi", "north", ["north", "gate.example", "192.0.2.7"]),
    ],
)
def test_a_child_reaches_its_parent_by_loopback_and_its_hosts_only(ours, handshake, child, parent, hosts):
    for host in ["localhost", "127.0.0.1", "::1", *hosts]:
        assert handshake(ours[child], ours[parent], host) == (parent, child)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(ours[child], ours[parent], "elsewhere.example")


@pytest.mark.parametrize("with_authorities", [False, True])
def test_an_edge_cannot_pose_as_the_server(ours, handshake, with_authorities):
    edge = ours["north"]
    chain = edge.certificate + (ours["pi"].parents if with_authorities else b"")
    with pytest.raises(ssl.SSLCertVerificationError, match=r"local issuer|self.signed"):
        handshake(edge, replace(edge, certificate=chain))


def test_a_device_cannot_pose_as_an_edge(ours, handshake):
    with pytest.raises(ssl.SSLCertVerificationError, match=r"purpose|mismatch"):
        handshake(ours["pi"], replace(ours["pi"], children=ours["north"].children), "pi")


def test_the_server_cannot_pose_as_a_child(ours, handshake):
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(replace(ours["server"], parents=ours["pi"].parents), ours["north"])


def test_another_fleet_is_refused_on_either_side(ours, handshake, tmp_path):
    theirs = members(tmp_path / "theirs")
    for parent in ("server", "north"):
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(replace(theirs["pi"], parents=ours["pi"].parents), ours[parent])
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(ours["pi"], replace(theirs[parent], children=ours[parent].children))


def test_renewed_parents_keep_their_hosts_and_their_children(ours, handshake, tmp_path):
    root = tmp_path / "ours"
    enrol(root / "fleet", Enrolment(["north"], "edge", root, ["new.example"], ["192.0.2.1"], renew=True))
    edge, server = load_credentials(root / "north", "edge"), FleetFolder(root / "fleet").server_credentials()
    for parent, hosts in ((edge, ["gate.example", "new.example"]), (server, ["hub.example", "192.0.2.1"])):
        for host in hosts:
            assert handshake(ours["pi"], parent, host) == (parent.identity.name, "pi")
