"""The files with which a client or a worker proves who it is, and knows its servers."""

import os
import re
import ssl
from pathlib import Path
from typing import Any

import grpc

from regatta._log import log

Location = str | os.PathLike[str] | None

_MAX_TOKEN_FILE = 4096


class Credentials:
    """Each file's path comes from its argument, or else its environment variable, or else the
    credentials folder. With no files, connections are plain text. Certificates are read now, and
    the token is read for each call. Thread-safe.

    Raises ValueError. No message holds a file's contents, or a value that is not an existing path,
    since a user may have given the secret itself.
    """

    def __init__(
        self,
        folder: Location,
        tls_ca: Location,
        tls_cert: Location,
        tls_key: Location,
        token_file: Location,
    ) -> None:
        home = _given("credentials", folder, "folder")
        ca = _given("tls_ca", tls_ca, "file") or _within(home, "ca.crt")
        cert = _given("tls_cert", tls_cert, "file") or _within(home, "tls.crt")
        key = _given("tls_key", tls_key, "file") or _within(home, "tls.key")
        token = _given("token_file", token_file, "file") or _within(home, "token")
        if home and not (ca or cert or key or token):
            raise ValueError(
                f"credentials: {home} has no ca.crt, tls.crt, tls.key or token. Name one holder's "
                "folder, such as users/NAME or workers/ID."
            )
        # Keyed by the names of the native programs' flags.
        self.files = {"tls-ca": ca, "tls-cert": cert, "tls-key": key, "token-file": token}
        self.ca = ca
        self.certificate = cert
        # The same settings for Python's TLS, whose errors say more than gRPC's.
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.context.set_alpn_protocols(["h2"])
        # gRPC's ChannelCredentials, or None for plain text.
        self.for_channel: Any = None
        if ca or cert or key or token:
            self.for_channel = grpc.ssl_channel_credentials(
                _load_roots(self.context, ca), *_load_identity(self.context, cert, key)
            )
        if token:
            self.for_channel = grpc.composite_channel_credentials(
                self.for_channel, grpc.metadata_call_credentials(_Bearer(token), "token")
            )


class _Bearer:
    """gRPC's AuthMetadataPlugin. A file that is being rewritten may be absent or empty for a
    moment, so the last token stands in until it is sound again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = _read_token(path)
        self._warned = False

    def __call__(self, _context: object, callback: Any) -> None:
        try:
            self._token, self._warned = _read_token(self._path), False
        except ValueError as error:
            if not self._warned:
                log.warning("%s The last token is used meanwhile.", error)
            self._warned = True
        callback([("authorization", f"Bearer {self._token}")], None)


def _given(name: str, argument: Location, kind: str) -> Path | None:
    variable = f"REGATTA_{name.upper()}"
    value = argument or os.environ.get(variable)
    if not value:
        return None
    if not (os.path.isdir if kind == "folder" else os.path.isfile)(value):
        raise ValueError(
            f"{name if argument else variable}: there is no such {kind}, or it is out of this "
            "user's reach. Give its path."
        )
    # Symbolic links are not resolved, since Kubernetes updates a Secret by repointing a link.
    return Path(value).absolute()


def _within(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and os.path.exists(folder / name) else None


def _read(name: str, path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise ValueError(f"{name}: cannot read {path}: {error.strerror}.") from None


def _read_token(path: Path) -> str:
    data = _read("token_file", path, _MAX_TOKEN_FILE + 1)
    word = data.removeprefix(b"\xef\xbb\xbf").strip()
    if len(data) > _MAX_TOKEN_FILE or not re.fullmatch(rb"[!-~]+", word):
        raise ValueError(f"token_file: {path} must hold one word of printable ASCII.")
    return word.decode()


def _load_roots(context: ssl.SSLContext, ca: Path | None) -> bytes | None:
    if ca is None:
        # Left to itself, gRPC trusts a bundle of its own, and not the system's.
        context.load_default_certs()
        roots = context.get_ca_certs(binary_form=True)
        return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode() or None
    pem = _read("tls_ca", ca)
    try:
        context.load_verify_locations(ca)
    except OSError:
        raise ValueError(f"tls_ca: {ca} is not a certificate in PEM.") from None
    return pem


def _load_identity(
    context: ssl.SSLContext, cert: Path | None, key: Path | None
) -> tuple[bytes | None, bytes | None]:
    """The key and the certificate."""
    if cert is None and key is None:
        return None, None
    if cert is None or key is None:
        raise ValueError("tls_cert and tls_key go together. Give both, or neither.")
    pair = _read("tls_key", key), _read("tls_cert", cert)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password="")
    except OSError:
        raise ValueError(
            f"tls_cert and tls_key: {cert} and {key} are not a certificate and its unencrypted "
            "key, in PEM."
        ) from None
    return pair
