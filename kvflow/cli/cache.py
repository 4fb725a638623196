"""`kvflow cache`: look into a disk tier or a shared store, check it, or empty it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import mmap
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvflow.config import Config
from kvflow.errors import ConfigError, KVFlowError, StoreError
from kvflow.layout.groups import Layout
from kvflow.model import ModelSpec
from kvflow.runtime.generations import generation_after
from kvflow.sizes import format_size
from kvflow.stores import disk_index
from kvflow.stores.deadlines import within
from kvflow.stores.disk import LARGEST_SIZE, DiskStore
from kvflow.stores.objects.buckets import Folder
from kvflow.stores.selection import for_the_chain, store_at
from kvflow.stores.staging import keeping, padded, pieces
from kvflow.stores.store import Listed, Pages

_ACTIONS = {
    "stats": "Count each model's pages and bytes. Managers may be running.",
    "verify": "Read every page and check it. Damaged pages are removed, and make it exit with 1.",
    "clear": "Remove every model's pages, or one's. Running managers forget them too.",
}
_TIMEOUT = 20.0
_SECONDS_PER_CALL = 600.0

_Models = dict[str, list[Listed]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        add = actions.add_parser(name, help=summary, description=summary).add_argument
        add("store", metavar="STORE", help="a disk_path, or a remote_url")
        add("--model", help="only this one: its id in `stats`, or its Hugging Face config.json")
        add("--name", help="with a config.json: the name that the model was given")
        add("--revision", help="with a config.json: the revision that it was given")
        add("--dtype", help="with a config.json: of the KV (default: the model's)")
        add("--tokens-per-block", type=int, metavar="N", help="with a config.json (default: 16)")
        add("--json", action="store_true", help="print the figures as JSON")
        if name == "clear":
            add("--erase", action="store_true", help="overwrite the freed bytes of a disk tier")


def run(args: argparse.Namespace) -> int:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        report = asyncio.run(_act(args, progress))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report, args.action)
    return int(report.get("damaged", 0) > 0)


async def _act(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    folder = _disk_folder(args.store)
    if (erase := getattr(args, "erase", False)) and folder is None:
        raise ConfigError(
            "--erase is for a disk tier; leave it out to delete a shared store's pages"
        )
    wanted = _model_id(args)
    async with contextlib.AsyncExitStack() as stack:
        store: Any = None
        unlisted = 0
        if folder is None:
            store = await stack.enter_async_context(_opened(None, args.store))
        # A disk is listed first, because opening it drops what is plainly damaged.
        models = await _list(folder, store, progress)
        if args.action == "clear" and folder is None and _is_whole_id(args.model):
            # Workers may hold pages that the store has lost, and would write them again.
            name = args.model[:32].lower()
            models.setdefault(
                name, [Listed(name, np.zeros((0, 32), np.uint8), np.zeros(0, np.uint64))]
            )
        models = _chosen(models, wanted)
        if folder is not None and args.action != "stats":
            unlisted = disk_index.count_damaged_records(folder)
            store = await stack.enter_async_context(_opened(folder, args.store))
        rows: list[dict[str, Any]] = [
            {"id": name} | _totals(batches) for name, batches in sorted(models.items())
        ]
        total = sum(row["bytes"] for row in rows)
        for row in rows if args.action != "stats" else ():
            store.switch(bytes.fromhex(row["id"]).ljust(32, b"\0"))
            if args.action == "clear":
                await _clear(store, row["id"], progress)
            else:
                row["damaged"] = await _verify(store, models[row["id"]], progress)
        report = {"models": rows, "pages": sum(row["pages"] for row in rows), "bytes": total}
        if args.action == "verify":
            unlisted += getattr(getattr(store, "store", None), "damaged_values", 0)
            report["damaged"] = unlisted + sum(row["damaged"] for row in rows)
        if erase and folder is not None:
            report["erased_bytes"] = _erase(folder, progress)
    return report


def _disk_folder(store: str) -> Path | None:
    """None for a URL. A folder must be a store already, since opening it would make it one."""
    if "://" in store:
        if store.strip().lower().startswith("file:") and not (root := Folder(store).root).is_dir():
            hint = "leave out file://" if disk_index.is_store(root.parent) else "check its path"
            raise StoreError(f"{str(root.parent)!r} is no shared folder; {hint}")
        return None
    if disk_index.is_store(folder := Path(os.path.expanduser(store))):  # noqa: PTH111
        return folder
    shown = "that" if "@" in store else repr(store)  # It may be a mistyped URL, with a password.
    raise StoreError(
        f"{shown} is no disk tier; give a manager's disk_path, or its remote_url, such as "
        "valkey://HOST or file:///FOLDER"
    )


@contextlib.asynccontextmanager
async def _opened(folder: Path | None, url: str) -> AsyncIterator[Any]:
    # The largest quota, so that opening evicts nothing.
    store = DiskStore(folder, LARGEST_SIZE) if folder else for_the_chain(store_at(url, _TIMEOUT))
    try:
        await store.open(bytes(32))
        yield store
    except (KVFlowError, OSError):
        raise
    except Exception as error:  # A client's own errors may repeat the URL.
        cause = type(error).__name__
        raise StoreError(f"the store failed with {cause}. Check that it is up") from None
    finally:
        await within(_TIMEOUT, store.aclose)


def _model_id(args: argparse.Namespace) -> str | None:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    of_model, of_config = given("name", "revision", "dtype"), given("tokens_per_block")
    if args.model is None or re.fullmatch(r"[0-9a-fA-F]{4,64}", args.model):
        if stray := next(iter(of_model | of_config), None):
            option = stray.replace("_", "-")
            raise ConfigError(f"--{option} chooses no model by itself; add --model CONFIG_JSON")
        return None if args.model is None else str(args.model).lower()
    if not os.path.exists(os.path.expanduser(args.model)):  # noqa: PTH110, PTH111 (never raise)
        raise ConfigError(
            f"--model {args.model!r} is no file; give a config.json, or at least four digits of an "
            "id that `stats` lists"
        )
    return Layout(
        Config(ModelSpec.from_hf_config(args.model, **of_model), **of_config)
    ).identity.hex()


def _is_whole_id(model: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-fA-F]{32,64}", model or ""))


def _chosen(models: _Models, wanted: str | None) -> _Models:
    if wanted is None:
        return models
    # A disk keeps a shorter start of the id than a server does.
    found = [name for name in models if name.startswith(wanted) or wanted.startswith(name)]
    if len(found) != 1:
        count = "several models" if found else "no model"
        raise ConfigError(f"the store has {count} with the id {wanted[:32]}; `stats` lists the ids")
    return {found[0]: models[found[0]]}


async def _list(folder: Path | None, store: Any, progress: Progress) -> _Models:
    task, models = progress.add_task("Listing", total=None), _Models()

    def take(listed: Listed) -> None:
        models.setdefault(listed.namespace, []).append(listed)
        progress.advance(task, len(listed.keys))

    if folder is None:
        await store.survey(take)
    else:
        for listed in disk_index.listing(folder):
            take(listed)
    progress.remove_task(task)
    return models


def _totals(batches: list[Listed]) -> dict[str, Any]:
    sizes = np.concatenate([batch.sizes for batch in batches])
    return {"pages": len(sizes), "bytes": int(sizes.sum())}


async def _verify(store: Any, batches: list[Listed], progress: Progress) -> int:
    """How many are damaged. A shared store may also have evicted some since the listing."""
    task = progress.add_task(batches[0].namespace, total=_totals(batches)["bytes"])
    errors, unread, memory = store.usage().errors, 0, np.zeros(0, np.uint8)
    for batch in batches:
        for rows in pieces(batch.sizes):
            room = padded(batch.sizes[rows])
            if len(memory) < room.sum():
                memory = np.frombuffer(mmap.mmap(-1, int(room.sum())), np.uint8)
            addresses = np.cumsum(room) - room + np.uint64(memory.ctypes.data)
            pages = Pages(batch.keys[rows], addresses, batch.sizes[rows])
            unread += int((~await keeping(memory, store.read(pages))).sum())
            progress.advance(task, int(pages.sizes.sum()))
    if await store.agree(0) is None:
        raise StoreError("the store stopped answering. Check that it is up, and verify again")
    return int(store.usage().errors - errors) if store.traits.shared else unread


async def _clear(store: Any, name: str, progress: Progress) -> None:
    task = progress.add_task(f"Clearing {name}", total=None)
    if store.traits.shared:
        # Running managers learn of it, and so do not write back what their memory holds.
        known = await store.agree(0)
        if known is None or await store.agree(generation_after(known)) is None:
            raise StoreError("the store did not record the clear. Check that it is up and writable")
    await within(_SECONDS_PER_CALL, store.clear)
    progress.remove_task(task)


def _erase(folder: Path, progress: Progress) -> int:
    task, done = progress.add_task("Erasing"), 0
    for done, total in disk_index.erase_unused(folder):
        progress.update(task, completed=done, total=total)
    return done


def _print(report: dict[str, Any], action: str) -> None:
    console = Console(markup=False, highlight=False)
    table = Table("Model", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Pages", "Size", *(["Damaged"] if action == "verify" else [])):
        table.add_column(heading, justify="right")
    for row in report["models"]:
        damaged = [f"{row['damaged']:,}"] if action == "verify" else []
        table.add_row(row["id"], f"{row['pages']:,}", format_size(row["bytes"]), *damaged)
    if report["models"]:
        console.print(table)
    verb = {"stats": "It holds", "verify": "Checked", "clear": "Removed"}[action]
    console.print(f"{verb} {report['pages']:,} pages, {format_size(report['bytes'])}.")
    if "damaged" in report:
        console.print(f"{report['damaged']:,} were damaged or unreadable.")
    if "erased_bytes" in report:
        console.print(f"Overwrote {format_size(report['erased_bytes'])} with zeros.")
