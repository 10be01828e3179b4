"""Tells why TLS or a proxy fails. To gRPC, every such failure is a server that is not there."""

import socket
import ssl

from regatta._credentials import Credentials
from regatta._proxy import host_of, proxy_variable

# In seconds.
_TIMEOUT = 2.0


def explain(address: str, credentials: Credentials) -> str | None:
    """Says why the connection fails, by making one TLS handshake and sending nothing else. None if
    neither TLS nor a proxy is the problem."""
    if variable := proxy_variable(address):
        return (
            f"calls go through the proxy in {variable}. To go straight to this host, list it in "
            "no_proxy"
        )
    host, port = host_of(address), address.rpartition(":")[2]
    secure = credentials.for_channel is not None
    uses_tls = "it uses TLS. Name your folder with credentials or REGATTA_CREDENTIALS"
    try:
        with (
            socket.create_connection((host, int(port)), _TIMEOUT) as plain,
            credentials.context.wrap_socket(plain, server_hostname=host) as connection,
        ):
            return _explain_silence(connection, credentials) if secure else uses_tls
    except ssl.SSLCertVerificationError as error:
        if not secure:
            return uses_tls
        return (
            f"its certificate is not trusted under {credentials.ca or 'the roots of this system'}: "
            f"{error.verify_message.rstrip('.')}. Check the CA, the host's name and the clock"
        )
    except ssl.SSLError as error:
        if secure and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "it does not use TLS. Connect without credentials, or give it some"
        return None
    except (OSError, ValueError):
        return None


def _explain_silence(connection: ssl.SSLSocket, credentials: Credentials) -> str | None:
    """Under TLS 1.3 a server checks the client's certificate after the handshake. If it accepts the
    certificate, it sends data first, and otherwise it hangs up."""
    try:
        if connection.recv(1):
            return None
    except (ssl.SSLError, ConnectionError):
        pass
    if credentials.certificate is None:
        return "it demands a client certificate. Give tls_cert and tls_key, or a folder with both"
    return (
        f"it refuses the client certificate {credentials.certificate}, which has expired or is "
        "from another CA. Make a new one with `coordinator credentials`"
    )
