"""The `kvflow` command: finds the subcommand, runs it and turns errors into exit codes."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from kvflow.errors import KVFlowError

# Name: (module, summary). A module has `add_arguments(parser)` and `run(args) -> int`, and is
# imported only when its command is chosen.
COMMANDS: dict[str, tuple[str, str]] = {
    "bench": ("kvflow.cli.bench.command", "Verify and time every copy route on this machine."),
    "cache": ("kvflow.cli.cache", "Count, verify or clear the pages in a store."),
    "graph": ("kvflow.cli.graph", "Draw the life cycle of a request's cache."),
    "plan": ("kvflow.cli.plan", "Show what a model's cache costs, and what fits."),
    "replay": (
        "kvflow.cli.replay.command",
        "Run a trace, or a built-in workload, through the cache.",
    ),
}

_BAD_INPUT = 2
_KILLED_BY = 128  # Shells report a signal as this plus its number.


def _version() -> str:
    try:
        return importlib.metadata.version("kvflow")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kvflow", description="An asyncio KV-cache manager for LLM serving."
    )
    parser.add_argument("--version", action="version", version=f"kvflow {_version()}")
    parser.set_defaults(run=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.run is None:
        parser.print_help()
        return 0
    return int(args.run(args))


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _one_line(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.filename}: {error.strerror}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    # `except*`, because an error raised under a task group arrives inside an exception group.
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except* BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        code = _KILLED_BY + signal.SIGPIPE
    except* (KVFlowError, OSError) as errors:
        print(f"kvflow: error: {_one_line(next(_leaves(errors)))}", file=sys.stderr)
        code = _BAD_INPUT
    except* KeyboardInterrupt:
        code = _KILLED_BY + signal.SIGINT
    return code


if __name__ == "__main__":
    sys.exit(main())
