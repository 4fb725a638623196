"""`kvflow graph`: the life cycle of a request's cache."""

from __future__ import annotations

import argparse

from kvflow.graph import StateGraph

_FORMATS = {"mermaid": StateGraph.mermaid, "dot": StateGraph.dot, "svg": StateGraph.svg}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", type=str.lower, choices=_FORMATS, default="mermaid", help="default: mermaid"
    )


def run(args: argparse.Namespace) -> int:
    print(_FORMATS[args.format](StateGraph()), end="")
    return 0
