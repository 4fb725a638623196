"""`kvflow replay --report`: its flags, and the checks that are made before the replay starts."""

from __future__ import annotations

import argparse
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from kvflow.cli.replay.run import Options, Result
from kvflow.cli.report.record import Recording
from kvflow.cli.report.sweep import Point
from kvflow.config import Config
from kvflow.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("report").add_argument
    add("--report", metavar="FILE", help="write a self-contained HTML page with charts")
    add(
        "--sweep",
        nargs="*",
        metavar="SIZE",
        help="replay again with one tier of each size, and give the hit rates beside LRU's and "
        "the optimum (from a quarter of the device size to 16 times it)",
    )


class Report(Recording):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--report needs matplotlib; run `pip install 'kvflow[report]'`")
        self._path = path = Path(os.path.expanduser(args.report))  # noqa: PTH111
        self._workload = "the built-in chats" if args.trace is None else Path(args.trace).name
        if path.is_dir():
            raise ConfigError(f"--report {path} is a folder; name a file, such as report.html")
        if not path.parent.is_dir() or not os.access(
            path if path.exists() else path.parent, os.W_OK
        ):
            raise ConfigError(f"--report {path} cannot be written; check that its folder exists")
        # As in `kvflow replay --report trace.jsonl`, where the report's name has been left out.
        if path.is_file() and path.stat().st_size and not _is_html(path):
            raise ConfigError(f"--report would overwrite {path}, which is not HTML; name another")

    def write(
        self, config: Config, options: Options, result: Result, points: Sequence[Point]
    ) -> None:
        from kvflow.cli.report.page import render

        page = render(self._workload, config, options, result, self, points)
        self._path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _is_html(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return True
    with path.open("rb") as file:
        return file.read(14).lower() == b"<!doctype html"
