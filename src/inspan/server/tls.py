"""The TLS context, which is made before anything loads so that a mistake costs no time."""

import os
import ssl

from inspan.core.errors import bad_setting


def tls_context(
    certfile: str | None = None,
    keyfile: str | None = None,
    ca_certs: str | None = None,
    cert_reqs: int = 0,
    ciphers: str | None = None,
) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile or ca_certs or cert_reqs or ciphers:
            raise bad_setting("The --ssl flags need a certificate.", "Add --ssl-certfile.")
        return None
    if cert_reqs not in list(ssl.VerifyMode):
        raise bad_setting(f"--ssl-cert-reqs cannot be {cert_reqs}.", "Use 0, 1 or 2.")
    if cert_reqs and not ca_certs:
        raise bad_setting(
            "--ssl-cert-reqs has nothing to check clients against.", "Add --ssl-ca-certs."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(cert_reqs)
    try:
        flags = "--ssl-certfile and --ssl-keyfile"
        key = _file("--ssl-keyfile", keyfile) if keyfile else None
        # With no password given, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(_file("--ssl-certfile", certfile), key, password=lambda: "")
        if ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(_file(flags, ca_certs))
        if ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(ciphers)
    except OSError as error:
        raise bad_setting(
            f"OpenSSL refused {flags}: {error}",
            "Use PEM files, a key that matches the certificate and has no passphrase, "
            "and ciphers from `openssl ciphers`.",
        ) from None
    return context


def _file(flag: str, path: str) -> str:
    path = os.path.expanduser(path)
    if not os.access(path, os.R_OK):
        raise bad_setting(f"{flag} {path} cannot be read.", "Check the path and its permissions.")
    return path
