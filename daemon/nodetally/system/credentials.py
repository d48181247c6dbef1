"""The bearer token and the TLS contexts, for the daemon and for commands."""

import contextlib
import os
import re
import ssl
from pathlib import Path

from nodetally.settings import Settings, SettingsError
from nodetally_probes.linux.native import file_stamp

_MAX_TOKEN_BYTES = 4096
# Where Debian's, Red Hat's and SUSE's families keep the authorities that the host trusts.
_HOST_AUTHORITIES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
)


def read_token(path: Path) -> bytes:
    """Raises SettingsError, whose message never holds the file's content."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            content = file.read(_MAX_TOKEN_BYTES + 1) or b""
    except OSError as error:
        raise SettingsError(f"token_file: {path} cannot be read: {error.strerror}") from None
    token = content.removeprefix(b"\xef\xbb\xbf").strip()
    if not token:
        raise SettingsError(f"token_file: {path} is empty")
    if len(content) > _MAX_TOKEN_BYTES or not re.fullmatch(rb"[!-~]+", token):
        rule = f"one word of at most {_MAX_TOKEN_BYTES} printable ASCII characters"
        raise SettingsError(f"token_file: {path} must hold {rule}")
    return token


def client_token(path: Path | None) -> str | None:
    """The token that a command presents, if it has a file. Raises SettingsError."""
    return read_token(path).decode() if path else None


def for_server(settings: Settings) -> ssl.SSLContext | None:
    """Check the token, and make the TLS context if there is to be one. Raises SettingsError."""
    if settings.token_file:
        read_token(settings.token_file)
    if settings.tls_cert_file is None:
        return None
    certificate = settings.tls_cert_file
    loaded = file_stamp(str(certificate))
    current = context = _server_context(certificate, settings)

    def renew(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """Serve a renewed certificate at once, since local clients trust only what is on disk."""
        nonlocal current, loaded
        if (stamp := file_stamp(str(certificate))) != loaded:
            # The new key may not have been written yet. The old pair serves until it has.
            with contextlib.suppress(SettingsError):
                current, loaded = _server_context(certificate, settings), stamp
        connection.context = current

    # OpenSSL calls this in every handshake, whether or not the client names a server.
    context.sni_callback = renew
    return context


def _server_context(certificate: Path, settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _present(context, "tls_cert_file", certificate, settings.tls_key_file)
    if settings.tls_client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        _trust(context, "tls_client_ca_file", settings.tls_client_ca_file)
    return context


def client_context(url: str, settings: Settings, own_daemon: bool) -> ssl.SSLContext | None:
    """The TLS context for a command's requests, if the URL needs one. Raises SettingsError."""
    if not url.lower().startswith("https:"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if own_daemon and settings.tls_cert_file:
        # A certificate seldom names 127.0.0.1, so trust this very certificate instead of a name.
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        _trust(context, "tls_cert_file", settings.tls_cert_file, only_first=True)
    elif settings.ca_file:
        _trust(context, "ca_file", settings.ca_file)
    else:
        _trust_host(context)
    if settings.client_cert_file:
        _present(context, "client_cert_file", settings.client_cert_file, settings.client_key_file)
    return context


def _present(context: ssl.SSLContext, setting: str, certificate: Path, key: Path | None) -> None:
    try:
        # With no password given, OpenSSL would prompt for one.
        context.load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        if key is None and isinstance(error, ssl.SSLError):
            cause = f"{certificate} does not hold both a certificate and its key"
            raise SettingsError(
                f"{setting}: {cause}; set {setting.replace('cert', 'key')}"
            ) from None
        files = f"{certificate} and its key {key}" if key else certificate
        raise SettingsError(f"{setting}: {files} cannot be loaded: {error}") from None


def _trust_host(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # The packages bundle their own OpenSSL, which finds no authorities unless a
    # variable names them.
    defaults = ssl.get_default_verify_paths()
    if not (defaults.cafile or defaults.capath):
        for path in _HOST_AUTHORITIES:
            with contextlib.suppress(OSError):
                context.load_verify_locations(path)
                break


def _trust(context: ssl.SSLContext, setting: str, path: Path, only_first: bool = False) -> None:
    try:
        if only_first:
            first, end, _ = path.read_text(errors="ignore").partition(ssl.PEM_FOOTER)
            context.load_verify_locations(cadata=first[first.find(ssl.PEM_HEADER) :] + end)
        else:
            context.load_verify_locations(path)
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"{setting}: {path} cannot be loaded: {error}") from None
