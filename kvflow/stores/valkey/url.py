"""The remote tier's URL. No message repeats any of it, because it may hold a password."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from kvflow.errors import ConfigError

Address = tuple[str, int]

_USES_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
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
        raise _malformed("its scheme is not redis, rediss, valkey or valkeys")
    if not parts.hostname or parts.fragment:
        raise _malformed("it names no host, or has a '#'")
    if not re.fullmatch(r"/?[0-9]{0,9}/?", parts.path):
        raise _malformed("its path is not a database number")
    tls = _USES_TLS[parts.scheme]
    if parts.query and not tls:
        raise _malformed("it has options, which only rediss and valkeys take")
    options = {
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "db": int(parts.path.strip("/") or 0),
    }
    address = parts.hostname, 6379 if port is None else port
    return RemoteUrl(address, tls, options | (_tls_options(parts.query) if tls else {}))


def _tls_options(query: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in _FILE_OPTIONS:
            if not os.path.isfile(value):  # noqa: PTH113 (never raises)
                raise ConfigError(f"{name} in the remote URL names no file; give a PEM file's path")
            options[name] = value
        elif name not in _CHOICE_OPTIONS:
            known = ", ".join([*_FILE_OPTIONS, *_CHOICE_OPTIONS])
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
