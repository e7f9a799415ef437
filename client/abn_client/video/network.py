"""Opens a stream's URL. Every TLS connection is verified, also those that a playlist names."""

import base64
import ssl
import urllib.request
from contextlib import closing
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import av
import certifi
from av.container import InputContainer

from abn_client.video.container import VIDEO_FORMATS, size_limit
from abn_core.errors import VideoError

_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls,rtp,udp,crypto",  # never `file`: a playlist cannot read this disk
    "rtsp_transport": "tcp",
    "tls_verify": "1",
    "analyzeduration": "1000000",
}
_SILENCE_SECONDS = 10.0
_open = partial(av.open, mode="r", timeout=_SILENCE_SECONDS, metadata_errors="replace")


def _trusted_roots(authority: Path | None) -> str:
    """PyAV's FFmpeg looks for roots only where its build machine kept them."""
    return str(authority or ssl.get_default_verify_paths().cafile or certifi.where())


class _OnlyTls(urllib.request.HTTPHandler):
    def http_open(self, request: urllib.request.Request) -> Any:
        raise OSError(0, "an https stream led to a plain http address")


class _Part:
    """A playlist or a segment. It has no `seek`, and a broken connection ends it, as a missing segment would."""

    def __init__(self, response: Any) -> None:
        self._response, self.final_url = response, response.url

    def read(self, size: int) -> bytes:
        try:
            return self._response.read1(size)
        except (OSError, HTTPException):
            return b""

    def close(self) -> None:
        self._response.close()


class _PlaylistParts:
    """Fetches what a playlist names. FFmpeg's own connections for those would not inherit `tls_verify`."""

    def __init__(self, roots: str) -> None:
        context = ssl.create_default_context(cafile=roots)
        self._opener = urllib.request.build_opener(_OnlyTls, urllib.request.HTTPSHandler(context=context))

    def __call__(self, url: str, _flags: int, options: dict[str, str]) -> _Part:
        parts = urlsplit(url)
        if parts.scheme != "https":
            cause = "encrypted segments" if parts.scheme.startswith("crypto") else "a part that is not https"
            raise OSError(0, f"its playlist names {cause}, which cannot be verified")
        request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
        if parts.username:
            secret = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode())
            request.add_unredirected_header("Authorization", f"Basic {secret.decode()}")
        if "end_offset" in options:
            request.add_header("Range", f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}")
        try:
            return _Part(self._opener.open(request, timeout=_SILENCE_SECONDS))
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise OSError(0, str(getattr(reason, "verify_message", None) or type(error).__name__)) from None


def _open_https(url: str, options: dict[str, str]) -> InputContainer:
    try:
        return _open(url, options=options | {"format_whitelist": f"{VIDEO_FORMATS},jpeg_pipe,mpjpeg"})
    except av.ArgumentError:  # a format that is not on that list
        fetch = _PlaylistParts(options["ca_file"])
    with closing(fetch(url, 0, {})) as playlist:  # its parts are named relative to where it really is
        url = url if urlsplit(playlist.final_url).path == urlsplit(url).path else playlist.final_url
    return _open(url, format="hls", io_open=fetch, options=options | {"http_persistent": "0", "http_multiple": "0"})


def open_url(url: str, name: str, authority: Path | None) -> InputContainer:
    """`authority` holds the certificates to trust, instead of this machine's."""
    options, scheme = _OPTIONS | size_limit() | {"ca_file": _trusted_roots(authority)}, urlsplit(url).scheme
    try:
        return _open_https(url, options) if scheme == "https" else _open(url, options=options)
    except (av.FFmpegError, OSError) as error:
        remedy = "Check the address" + (", and its certificate or --ca-cert" if scheme in ("https", "rtsps") else "")
        raise VideoError(f"Cannot open {name}: {error.strerror}. {remedy}.") from None
