"""The URL of a bucket, a folder or a Mooncake pool. It may hold a secret, so none is repeated."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from urllib.parse import SplitResult, parse_qsl, urlsplit

from kvflow.errors import ConfigError
from kvflow.sizes import parse_size

_SMALLEST_SIZE = 1 << 20


class StoreUrl:
    def __init__(self, url: str, form: str, known: Sequence[str]) -> None:
        """`form` is shown in errors, and `known` names the options."""
        self._form = form
        try:
            self.parts: SplitResult = urlsplit(url.strip())
            self.port = self.parts.port
            (self.parts.hostname or "").encode("idna")
        except ValueError:
            raise self.malformed("its host or port is not valid") from None
        if self.parts.fragment:
            raise self.malformed("it has a '#', which must be written %23")
        pairs = parse_qsl(self.parts.query, keep_blank_values=True)
        self.options = dict(pairs)
        for name, value in pairs:
            if name not in known:
                near = difflib.get_close_matches(name.lower(), known, 1)
                hint = f" (did you mean {near[0]}?)" if near else ""
                raise self.malformed(f"it has an option that is none of {', '.join(known)}{hint}")
            if not value or value != self.options[name]:
                raise self.malformed(f"its {name} needs one value")

    def size(self) -> int:
        """The option `size` in bytes, or 0."""
        if "size" not in self.options:
            return 0
        try:
            size = parse_size("size", self.options["size"], 0)
        except ConfigError:
            size = 0
        if size < _SMALLEST_SIZE:
            raise self.malformed("its size must be 1MiB or more, written like 500MB or 64GiB")
        return size

    def malformed(self, cause: str) -> ConfigError:
        return ConfigError(f"the remote URL cannot be used: {cause}. Its form is {self._form}")
