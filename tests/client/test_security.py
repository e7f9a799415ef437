"""TLS, client certificates and the authorisation header, against real Triton."""

import datetime
import http.server
import ipaddress
import os
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from select import select

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from abn_client import AbnError, ConnectionOptions, Model
from abn_client.runners.endpoint import Endpoint
from abn_client.video.live import LiveOptions, LiveSource
from abn_core.formats.repository import Repository
from abn_export.triton.server import serving
from support.footage import clock_video
from support.helpers import assert_same_proposals, run, saved

SECRET = "s3cr3t-t0ken"


def self_signed(folder):
    key = ec.generate_private_key(ec.SECP256R1())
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
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    """One self-signed certificate serves as authority, server and client."""
    certificate, key = self_signed(tmp_path_factory.mktemp("tls"))
    files = {"ca_certificate": certificate, "client_certificate": certificate, "client_key": key}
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


@contextmanager
def https_site(folder, certificate, key):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_a_stream_verifies_every_connection_against_this_machines_roots(credentials, model, tmp_path, monkeypatch):
    def seconds(url, **options):
        return list(LiveSource(url, model.pipeline.extractor, LiveOptions(**options)).events())[-1].seconds

    clock_video(tmp_path / "part.ts")
    stranger = self_signed(tmp_path)
    with (
        https_site(tmp_path, credentials.client_certificate, credentials.client_key) as trusted,
        https_site(tmp_path, *stranger) as untrusted,
    ):
        for name, part in (("near", "part.ts"), ("far", f"{untrusted}/part.ts")):
            saved(tmp_path, f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{part}\n#EXT-X-ENDLIST\n", f"{name}.m3u8")
        with pytest.raises(AbnError, match="Cannot open"):
            seconds(f"{trusted}/part.ts")
        assert seconds(f"{trusted}/part.ts", authority=credentials.ca_certificate) == pytest.approx(3)
        monkeypatch.setenv("SSL_CERT_FILE", str(credentials.ca_certificate))
        assert (seconds(f"{trusted}/part.ts"), seconds(f"{trusted}/near.m3u8")) == pytest.approx((3, 3))
        with pytest.raises(AbnError, match=r"Cannot open.*self.signed"):
            seconds(f"{trusted}/far.m3u8")
