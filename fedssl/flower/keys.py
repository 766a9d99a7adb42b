"""The server's TLS certificates, and the keys with which sites authenticate themselves.

A kit, which is the set of folders written for one deployment, has a certificate authority of its
own. Sites trust that authority, so the server's certificate can be renewed without reaching them.
"""

import hashlib
import ipaddress
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_ssh_private_key,
    load_ssh_public_key,
)

DAYS_VALID, _DAYS_OF_AUTHORITY = 365, 3650
_AUTHORITY = x509.Name.from_rfc4514_string("CN=fedssl authority")


class KeyAndCertificate(NamedTuple):
    """A private key and its certificate, both in PEM."""

    key: bytes
    certificate: bytes


def authority_keys() -> KeyAndCertificate:
    """Returns a new certificate authority, with a certificate that it has signed itself."""
    key = ec.generate_private_key(ec.SECP384R1())
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    extensions = [x509.BasicConstraints(ca=True, path_length=0), signs_certificates]
    return _certified(key, _AUTHORITY, key, _DAYS_OF_AUTHORITY, extensions)


def server_keys(host: str, authority_key: bytes) -> KeyAndCertificate:
    """Returns a new key and a certificate for this host and loopback, signed by the authority."""
    key, name = ec.generate_private_key(ec.SECP384R1()), x509.Name.from_rfc4514_string("CN=fedssl")
    hosts = x509.SubjectAlternativeName(map(_address_or_name, dict.fromkeys([host, "127.0.0.1"])))
    return _certified(key, name, load_pem_private_key(authority_key, None), DAYS_VALID, [hosts])


def site_key() -> bytes:
    """Returns a new private key, as `ssh-keygen -t ecdsa -b 384` writes it."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())


def public_half(private: bytes) -> bytes:
    """Returns the public key of a site's private key, in OpenSSH's format."""
    key = load_ssh_private_key(private, None).public_key()
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def fingerprint(public: bytes) -> str:
    """Returns a public key's SHA-256 fingerprint, as `ssh-keygen -l` shows it.

    It raises `ValueError` unless `public` is an ECDSA key in OpenSSH's format.
    """
    try:
        key = load_ssh_public_key(public.strip())
    except UnsupportedAlgorithm as error:
        raise ValueError(error) from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("it is no ECDSA key")
    digest = hashlib.sha256(b64decode(public.split()[1])).digest()
    return f"SHA256:{b64encode(digest).decode().rstrip('=')}"


def _certified(
    key: Any, name: x509.Name, signer: Any, days: int, extensions: list[Any]
) -> KeyAndCertificate:
    """Returns the key with a certificate for `days` days, which the key `signer` signs."""
    now, serial = datetime.now(UTC), x509.random_serial_number()
    builder = x509.CertificateBuilder(_AUTHORITY, name, key.public_key(), serial)
    builder = builder.not_valid_before(now - timedelta(days=1))  # clocks differ
    builder = builder.not_valid_after(now + timedelta(days=days))
    key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    for extension in [*extensions, key_id, signer_id]:
        is_critical = isinstance(extension, x509.BasicConstraints)
        builder = builder.add_extension(extension, is_critical)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)
    return KeyAndCertificate(private, certificate)


def _address_or_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
