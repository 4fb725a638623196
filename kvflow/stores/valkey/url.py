"""The remote tier's URL. No message repeats any of it, because it may hold a password."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from kvflow.errors import ConfigError

Address = tuple[str, int | None]
"""A host and a port, or a Unix socket's path and None."""

_USES_TLS = {"redis": False, "valkey": False, "unix": False, "rediss": True, "valkeys": True}
_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_CHOICE_OPTIONS: dict[str, dict[str, object]] = {
    "ssl_check_hostname": {"true": True, "1": True, "false": False, "0": False},
    "ssl_cert_reqs": {"required": "required", "none": "none"},
}


@attrs.frozen
class RemoteUrl:
    address: Address
    tls: bool
    options: dict[str, Any] = attrs.field(repr=False)
    """Keyword arguments for the client's connections."""
    expiry: int
    """The seconds for which an unused page is kept, or 0."""

    def hide_password(self, text: str) -> str:
        password = self.options["password"]
        return text.replace(password, "***") if password else text


def parse_remote_url(url: str) -> RemoteUrl:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise _malformed("its host or port is not valid") from None
    if parts.scheme not in _USES_TLS:
        raise _malformed("its scheme is not redis, rediss, valkey, valkeys or unix")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    address: Address
    if parts.scheme == "unix":
        if parts.hostname or port is not None or len(parts.path) < 2 or parts.fragment:
            raise _malformed("a Unix socket is written as unix://[user:password@]/path[?db=N]")
        address, database = (unquote(parts.path), None), _number(query, "db", 0)
    else:
        if not parts.hostname or parts.fragment:
            raise _malformed("it names no host, or has a '#'")
        if not re.fullmatch(r"/?[0-9]{0,9}/?", parts.path):
            raise _malformed("its path is not a database number")
        address = parts.hostname, 6379 if port is None else port
        database = int(parts.path.strip("/") or 0)
    expiry, tls = _number(query, "expire", 1), _USES_TLS[parts.scheme]
    if query and not tls:
        raise _malformed("it has an option other than expire, which only rediss and valkeys take")
    options = {
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "db": database,
    }
    return RemoteUrl(address, tls, options | (_tls_options(query) if tls else {}), expiry)


def address_text(address: Address) -> str:
    host, port = address
    return host if port is None else f"{host}:{port}"


def _number(query: dict[str, str], name: str, least: int) -> int:
    """Takes the option out. It is 0 if absent."""
    if (text := query.pop(name, None)) is None:
        return 0
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise ConfigError(f"{name} in the remote URL must be a whole number from {least} to 10**9")
    return int(text)


def _tls_options(query: dict[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in query.items():
        if name in _FILE_OPTIONS:
            if not os.path.isfile(value):  # noqa: PTH113 (never raises)
                raise ConfigError(f"{name} in the remote URL names no file; give a PEM file's path")
            options[name] = value
        elif name not in _CHOICE_OPTIONS:
            known = ", ".join(["expire", *_FILE_OPTIONS, *_CHOICE_OPTIONS])
            raise ConfigError(f"the remote URL has an unknown option; the options are {known}")
        elif value.lower() in (choices := _CHOICE_OPTIONS[name]):
            options[name] = choices[value.lower()]
        else:
            raise ConfigError(f"{name} in the remote URL must be one of {', '.join(choices)}")
    # Left to itself, the client accepts a certificate that was issued to any name.
    options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    return options


def _malformed(cause: str) -> ConfigError:
    return ConfigError(
        f"the remote URL cannot be used: {cause}. Write valkey://[user:password@]host[:port][/db], "
        "with the password percent-encoded"
    )
