"""An extender's `tlsConfig` as an SSL context."""

import base64
import ssl
from pathlib import Path

from berth.errors import InputError
from berth.keypair import load_key_pair
from berth.model.extender import Extender, ExtenderTLS


def ssl_context(extender: Extender) -> ssl.SSLContext:
    """As in kube-scheduler, `enableHTTPS` without a CA turns verification off."""
    tls = extender.tls_config or ExtenderTLS()
    try:
        authority = _pem(tls.ca_data, tls.ca_file)
        context = ssl.create_default_context(cadata=authority.decode() or None)
        if tls.insecure or (extender.enable_https and not authority):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        # Go accepts certificates that Python 3.13's strict checks refuse.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate := _pem(tls.cert_data, tls.cert_file):
            load_key_pair(context, certificate, _pem(tls.key_data, tls.key_file))
    except (OSError, ValueError, InputError) as error:
        raise InputError(str(error), subject=f"extender {extender.name}", field="tlsConfig") from None
    return context


def _pem(data: str, file: str) -> bytes:
    return Path(file).read_bytes() if file and not data else base64.b64decode(data)
