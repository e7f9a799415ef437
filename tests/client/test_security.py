"""TLS, client certificates and the authorisation header, against real Triton."""

import datetime
import ipaddress
import os
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from dataclasses import replace
from select import select

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from abn_client import AbnError, ConnectionOptions, Model
from abn_client.runners.endpoint import Endpoint
from abn_core.formats.repository import Repository
from abn_export.triton.server import serving
from support.helpers import assert_same_proposals, run

SECRET = "s3cr3t-t0ken"


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    """One self-signed certificate serves as authority, server and client."""
    folder, key = tmp_path_factory.mktemp("tls"), ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - datetime.timedelta(1), now + datetime.timedelta(1)
    )
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    (folder / "key.pem").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    files = {
        "ca_certificate": folder / "cert.pem",
        "client_certificate": folder / "cert.pem",
        "client_key": folder / "key.pem",
    }
    return ConnectionOptions(authorization=f"Bearer {SECRET}", **files)


@pytest.fixture(scope="module")
def urls(repository, credentials):
    """Triton has TLS only for gRPC, so its HTTP port gets the TLS proxy that a deployment would have."""
    certificate, key = credentials.client_certificate, credentials.client_key
    options = [
        "--grpc-use-ssl=1",
        "--grpc-use-ssl-mutual=1",
        f"--grpc-server-cert={certificate}",
        f"--grpc-server-key={key}",
        f"--grpc-root-cert={certificate}",
    ]
    # Without its shared-memory API the server also stands for one that cannot see the client's memory.
    options += [f"--http-restricted-api=inference:authorization=Bearer {SECRET}"]
    options += [f"--{flag}=shared-memory:admin=other" for flag in ("http-restricted-api", "grpc-restricted-protocol")]
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection(("127.0.0.1", server.ports.http)) as triton,
            ):
                while data := (ready := select([client, triton], [], [])[0][0]).recv(1 << 20):
                    (triton if ready is client else client).sendall(data)

    with (
        serving(Repository.open(repository), arguments=options) as server,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy,
    ):
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield {
            "grpcs": f"grpcs://127.0.0.1:{server.ports.grpc}",
            "https": f"https://127.0.0.1:{proxy.server_address[1]}",
        }
        proxy.shutdown()


@pytest.mark.parametrize("scheme", ["grpcs", "https"])
def test_tls_needs_a_trusted_server_and_a_client_certificate(scheme, urls, credentials, model, clip):
    with Model(url=urls[scheme], connection=credentials) as remote:
        assert_same_proposals(remote.infer(clip, top_k=5), model.infer(clip, top_k=5))
    for lacking in ({"ca_certificate": None}, {"client_certificate": None, "client_key": None}):
        with pytest.raises(AbnError, match=scheme):
            Model(url=urls[scheme], connection=replace(credentials, **lacking))


def test_a_wrong_token_is_denied_and_no_secret_is_printed(urls, credentials, clip):
    files = (
        "--ca-cert",
        credentials.ca_certificate,
        "--client-cert",
        credentials.client_certificate,
        "--client-key",
        credentials.client_key,
    )
    environment = os.environ | {"ABN_AUTHORIZATION": f"Bearer {SECRET}-old"}
    denied = run("abn-client", "infer", clip, "--url", urls["https"], *files, status=1, env=environment)
    assert "Access denied" in denied.stderr
    in_url = run("abn-client", "infer", clip, "--url", f"https://user:{SECRET}@127.0.0.1:1", status=2)
    assert SECRET not in denied.stderr + in_url.stderr + repr(credentials)


def test_a_token_never_leaves_the_machine_in_the_clear():
    with pytest.raises(AbnError, match="in the clear"):
        Endpoint.parse("http://triton.example:8000", ConnectionOptions(authorization="Bearer x"))
