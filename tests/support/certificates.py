"""A certificate authority of the tests' own."""

import datetime
import ipaddress
import uuid
from collections import namedtuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, pkcs12

DAY = datetime.timedelta(days=1)


class Identity(namedtuple("Identity", "key certificate root")):
    def _write(self, suffix, contents):
        path = self.root / f"{uuid.uuid4().hex[:8]}.{suffix}"
        path.write_bytes(contents)
        return path

    def pem(self, password=None):
        """Writes one PEM file with the key and the certificate."""
        key = self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption(password))
        return self._write("pem", key + self.certificate.public_bytes(Encoding.PEM))

    def p12(self, password):
        parts = (b"own", self.key, self.certificate, None, p12_encryption(password))
        return self._write("p12", pkcs12.serialize_key_and_certificates(*parts))


def encryption(password):
    if password is None:
        return serialization.NoEncryption()
    return serialization.BestAvailableEncryption(password.encode())


def p12_encryption(password):
    """PKCS12 encryption with few rounds, because a debug build derives keys slowly."""
    return PrivateFormat.PKCS12.encryption_builder().kdf_rounds(100).build(password.encode())


class Authority:
    def __init__(self, root, name="authority"):
        self.root, self.key = root, ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.certificate = self._sign(self.name, self.key, x509.BasicConstraints(True, None), False)
        self.path = root / f"{name}.pem"
        self.path.write_bytes(self.certificate.public_bytes(Encoding.PEM))

    def p12(self, password):
        """A trust store, as Java's keytool writes one."""
        path, entry = (
            self.path.with_suffix(".p12"),
            pkcs12.PKCS12Certificate(self.certificate, b"a"),
        )
        path.write_bytes(pkcs12.serialize_java_truststore([entry], p12_encryption(password)))
        return path

    def _sign(self, subject, key, extension, expired):
        start = datetime.datetime.now(datetime.UTC) - (3 if expired else 1) * DAY
        return (
            x509.CertificateBuilder()
            .issuer_name(self.name)
            .subject_name(subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(start)
            .not_valid_after(start + 2 * DAY)
            .add_extension(extension, critical=False)
            .sign(self.key, hashes.SHA256())
        )

    def issue(self, subject, address="127.0.0.1", host=None, expired=False):
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [x509.DNSName(host)] if host else []
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address)), *hosts])
        name = x509.Name.from_rfc4514_string(subject)
        return Identity(key, self._sign(name, key, names, expired), self.root)
