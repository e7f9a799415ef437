"""Network addresses, for the server and the client alike."""

import ipaddress
import socket

from abn_core.errors import AbnError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listening(host: str, port: int, option: str) -> socket.socket:
    """`option` is the one that chose the port."""
    try:
        return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])
    except OSError as error:
        raise AbnError(f"Cannot listen on {host}:{port}: {error.strerror}. Change {option} or --host.") from None
