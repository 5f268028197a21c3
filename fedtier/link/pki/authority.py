"""The fleet's signing key, and what each role's certificate allows."""

import ipaddress
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedtier.common.storage.status import Role
from fedtier.link.pki.credentials import certificate_pem, key_pem

LOOPBACK = ("localhost", "127.0.0.1", "::1")
BACKDATED = timedelta(days=1)  # for clocks that run behind
# An authority outlives all that it issues, whatever the clock read when it was made. RFC 5280 spells "never" so.
ALWAYS = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
PURPOSES = {
    "server": [ExtendedKeyUsageOID.SERVER_AUTH],
    "edge": [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH],
    "client": [ExtendedKeyUsageOID.CLIENT_AUTH],
}


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, start: datetime, end: datetime, *, issues: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not issues,
        key_cert_sign=issues,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=issues, path_length=0 if issues else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


@dataclass(frozen=True)
class Authority:
    """One key under two subjects. An edge dials trusting only the first, so no other edge can pose as its server."""

    key: ec.EllipticCurvePrivateKey
    for_server: x509.Certificate
    for_nodes: x509.Certificate

    @classmethod
    def generate(cls) -> Self:
        key, fleet = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex(4)

        def self_signed(issued: str) -> x509.Certificate:
            subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedtier fleet {fleet}: {issued}")])
            return _draft(subject, key, *ALWAYS, issues=True).issuer_name(subject).sign(key, hashes.SHA256())

        return cls(key, self_signed("server"), self_signed("edges and devices"))

    @classmethod
    def decode(cls, pem: bytes) -> Self:
        key = serialization.load_pem_private_key(pem, password=None)
        for_server, for_nodes = x509.load_pem_x509_certificates(pem)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != for_nodes.public_key():
            raise ValueError("the key is not that of the certificates")
        return cls(key, for_server, for_nodes)

    def encode(self) -> bytes:
        return key_pem(self.key) + self._certificates()

    def _certificates(self) -> bytes:
        return certificate_pem(self.for_server) + certificate_pem(self.for_nodes)

    def issue(self, name: str, role: Role, hosts: Iterable[str], days: int) -> bytes:
        """The content of a node's credentials file, with a new key."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject = x509.Name(
            [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role), x509.NameAttribute(NameOID.COMMON_NAME, name)]
        )
        draft = (
            _draft(subject, key, now - BACKDATED, now + timedelta(days=days), issues=False)
            .issuer_name((self.for_server if role == "server" else self.for_nodes).subject)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
            .add_extension(x509.ExtendedKeyUsage(PURPOSES[role]), critical=False)
        )
        if role != "client":
            addresses = dict.fromkeys(map(_address, (*LOOPBACK, name, *hosts)))
            draft = draft.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        return key_pem(key) + certificate_pem(draft.sign(self.key, hashes.SHA256())) + self._certificates()
