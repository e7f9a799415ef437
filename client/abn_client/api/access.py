"""Who may call."""

import os
import secrets
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from abn_core.errors import UsageError
from abn_core.support.addresses import is_loopback

TOKEN_VARIABLE = "ABN_API_TOKEN"


@dataclass(frozen=True)
class Access:
    token: str = field(default="", repr=False)
    is_open: bool = False  # without a token, also under other names than loopback's

    @classmethod
    def for_host(cls, host: str, is_open: bool) -> Self:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if token and is_open:
            raise UsageError(f"{TOKEN_VARIABLE} is set, and --no-auth says to ask for no token. Leave one out.")
        if not all("!" <= character <= "~" for character in token):
            raise UsageError(f"{TOKEN_VARIABLE} holds characters that a header cannot. Use letters and digits.")
        if not (token or is_open or is_loopback(host)):
            raise UsageError(f"Others can reach {host}. Set {TOKEN_VARIABLE} to a secret, or give --no-auth.")
        return cls(token, is_open)

    def check(self, request: Request) -> None:
        if self.token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.token.encode()):
                raise HTTPException(
                    401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
                )
            return
        # Without a token, any page that the user visits could call, directly or by pointing its own name here.
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not (self.is_open or _is_local(host)):
            raise HTTPException(403, f"Call it as localhost or 127.0.0.1, or set {TOKEN_VARIABLE}.")
        if origin is not None and origin.partition("://")[2] != host:
            raise HTTPException(403, "Another site's page may not call this.")


def _is_local(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
