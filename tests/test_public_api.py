"""Programs written against these names keep working: public_api.txt may gain lines, never lose one.

After adding to the API, write it anew with `python tests/test_public_api.py`.
"""

import argparse
import enum
import importlib
import inspect
from pathlib import Path

import pytest

from kvflow.cli.main import COMMANDS

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = {
    "kvflow": None,
    "kvflow.events": None,
    "kvflow.testing": None,
    "kvflow.integrations.prometheus": "prometheus_client",
    "kvflow.integrations.transformers": "transformers",
    "kvflow.integrations.zeromq": "zmq",
}
# Users are handed these, and never make one.
RETURNED = {
    "kvflow": ["stats.TierStats", "stats.GroupStats", "graph.StateGraph", "cache.Transition"],
}
NOT_CONSTRUCTED = {"Batch", "Cache", "PendingTokens", "Generation", "Step", "EventStream"}
NOT_CONSTRUCTED |= {"StateGraph", "Operation", "StoreOperation"}


def signature(function):
    found = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    return (
        str(found.replace(parameters=plain, return_annotation=found.empty))
        .replace("self, ", "")
        .replace("(self)", "()")
    )


def describe(name, value):
    if not inspect.isclass(value):
        kind = "async " * inspect.iscoroutinefunction(value)
        yield name + (f"{signature(value)} {kind}".rstrip() if inspect.isfunction(value) else "")
        return
    if issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        return
    made = value.__name__ not in NOT_CONSTRUCTED and not issubclass(value, enum.Enum)
    yield name + (signature(value) if made else "")
    own = [base for base in value.__mro__ if base.__module__.startswith("kvflow")]
    for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
        yield from describe(f"{name}.{member}", getattr(value, member))


def module_lines(name):
    module = importlib.import_module(name)
    for member in module.__all__:
        yield from describe(f"{name}:{member}", getattr(module, member))
    for path in RETURNED.get(name, ()):
        home, member = path.split(".")
        yield from describe(f"{name}:{path}", getattr(getattr(module, home), member))


def command_lines():
    for command, (module, _) in COMMANDS.items():
        importlib.import_module(module).add_arguments(
            parser := argparse.ArgumentParser(add_help=False)
        )
        for action in parser._actions:
            yield f"cli:{command} {' '.join(action.option_strings) or action.dest}"


def pinned(prefix):
    return [line for line in PINNED.read_text().splitlines() if line.startswith(f"{prefix}:")]


@pytest.mark.parametrize(("name", "needs"), MODULES.items())
def test_names_and_signatures_are_as_pinned(name, needs):
    if needs:
        pytest.importorskip(needs)
    assert list(module_lines(name)) == pinned(name)


def test_commands_and_flags_are_as_pinned():
    assert list(command_lines()) == pinned("cli")


if __name__ == "__main__":
    lines = [line for name in MODULES for line in module_lines(name)]
    PINNED.write_text("\n".join([*lines, *command_lines(), ""]))
