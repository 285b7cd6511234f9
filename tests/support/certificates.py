"""A throwaway certificate, which is its own authority."""

import shutil
import subprocess

import pytest


def tls_environment(folder, addresses=("127.0.0.1",)):
    """The variables that turn on Ray's TLS."""
    if shutil.which("openssl") is None:
        pytest.skip("needs the openssl command")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    names = ",".join(["DNS:localhost", *(f"IP:{each}" for each in addresses)])
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=ray"
    )
    files = ["-addext", f"subjectAltName={names}", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_CERT": certificate,
        "RAY_TLS_SERVER_KEY": key,
        "RAY_TLS_CA_CERT": certificate,
    }
