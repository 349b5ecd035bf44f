"""The certificates by which a scheduler, its workers and a driver know each other.

Dask runs whatever it is sent, so each side of each connection must show the certificate. It names no host, and one set
serves a whole cluster.
"""

import os
import ssl
import stat
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from seatrial.base.errors import SetupError, missing_extra_message
from seatrial.base.paths import describe_missing, display_path
from seatrial.base.text import read_text

_FILES = ("ca.pem", "cert.pem", "key.pem")
_MAX_FILE_BYTES = 1 << 16
_SOFTWARE_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ssl/certs", "/etc/alternatives")
"""A local sandbox can read much of these folders."""
_MAKE_THEM = "`seatrial certificates DIR` makes a set."


def require_extra(what: str) -> None:
    """Raises a `SetupError` unless Dask and cryptography are installed."""
    if not find_spec("distributed") or not find_spec("cryptography"):
        raise SetupError(missing_extra_message(what, "workers"))


@dataclass(frozen=True)
class Certificates:
    """An authority's certificate, a certificate that it signed, and that one's private key, each as PEM text."""

    authority: str
    certificate: str
    key: str = field(repr=False)

    @classmethod
    def generate(cls, days: int = 365) -> Self:
        """Makes a new set. The authority's own key is thrown away, so nothing else can be signed with it."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        now = datetime.now(UTC)
        authority_key = ec.generate_private_key(ec.SECP256R1())
        authority_name = f"Seatrial authority {os.urandom(8).hex()}"

        def sign(name: str, key: ec.EllipticCurvePrivateKey) -> str:
            builder = x509.CertificateBuilder(
                issuer_name=x509.Name.from_rfc4514_string(f"CN={authority_name}"),
                subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
                public_key=key.public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=now - timedelta(days=1),  # Another machine's clock may be behind.
                not_valid_after=now + timedelta(days=days),
            )
            builder = builder.add_extension(x509.BasicConstraints(key is authority_key, None), critical=True)
            return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

        key = ec.generate_private_key(ec.SECP256R1())
        key_text = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return cls(sign(authority_name, authority_key), sign("Seatrial cluster", key), key_text.decode())

    @classmethod
    def read(cls, folder: Path, setting: str) -> Self:
        """Raises a `SetupError` that begins with `setting` if the folder has no valid set, or exposes its key."""
        for name in _FILES:
            if not (folder / name).is_file():
                raise SetupError(f"{setting}: {describe_missing(folder / name)} {_MAKE_THEM}")
        key_file = folder / "key.pem"
        _refuse_software_folder(key_file, setting)
        if key_file.stat().st_mode & stat.S_IRWXO:
            raise SetupError(
                f"{setting}: every user can read {display_path(key_file)}, and could run any code on the workers "
                f"with it. Run: chmod 600 {key_file}"
            )
        certificates = cls(*(read_text(folder / name, max_bytes=_MAX_FILE_BYTES) for name in _FILES))
        try:
            certificates._shake_hands()
        except (ssl.SSLError, ValueError, TypeError) as error:
            reason = getattr(error, "verify_message", "its files are damaged, or are not of one set")
            raise SetupError(f"{setting}: {display_path(folder)} cannot be used: {reason}. {_MAKE_THEM}") from None
        return certificates

    def write(self, folder: Path) -> None:
        """Writes the set into a folder that has none yet. Only this user can read the files."""
        _refuse_software_folder(folder, "DIR")
        if folder.exists() and not folder.is_dir():
            raise SetupError(f"DIR: {display_path(folder)} is a file. Name a folder.")
        if any(os.path.lexists(folder / name) for name in _FILES):
            raise SetupError(
                f"DIR: {display_path(folder)} has certificates already, which may be in use. Name a new folder."
            )
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in zip(_FILES, (self.authority, self.certificate, self.key), strict=True):
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(text)

    def context(self, *, is_server: bool) -> ssl.SSLContext:
        """Returns a TLS context that shows the certificate, and accepts only a peer that shows it too."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.authority)
        with tempfile.NamedTemporaryFile("w") as file:  # Python loads a key only from a file. Its mode is 0600.
            file.write(f"{self.certificate}\n{self.key}")
            file.flush()
            context.load_cert_chain(file.name, password="")
        return context

    def _shake_hands(self) -> None:
        """Has a client check a server in memory, which fails for a set that has expired or is mixed up."""
        to_server = ssl.MemoryBIO()
        to_client = ssl.MemoryBIO()
        client = self.context(is_server=False).wrap_bio(to_client, to_server)
        server = self.context(is_server=True).wrap_bio(to_server, to_client, server_side=True)
        for side in (client, server, client, server):
            try:
                side.do_handshake()
            except ssl.SSLWantReadError:
                continue


def _refuse_software_folder(path: Path, setting: str) -> None:
    if any(path.resolve().is_relative_to(folder) for folder in _SOFTWARE_FOLDERS):
        raise SetupError(
            f"{setting}: {path} lies among this machine's software, which a sandbox can read. Keep the certificates "
            "elsewhere, such as in your home folder."
        )
