"""What every engine's integration must work out: a rank's folder, and which weights it runs."""

from __future__ import annotations

import re
from pathlib import Path

import attrs

from kvflow.errors import StoreError

_FOLDER = re.compile(r"replica-\d+-rank-\d+-of-(\d+)")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


@attrs.frozen
class Rank:
    """One worker among the `count` that hold a model, in one data-parallel `replica`."""

    index: int = 0
    count: int = 1
    replica: int = 0


def rank_folder(folder: Path, rank: Rank) -> Path:
    """This rank's part of a `disk_path`.

    Anything else there, such as the pages of another number of ranks, would break the quota.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = sorted(path.name for path in folder.iterdir())
    except (OSError, ValueError) as error:
        raise StoreError(
            f"disk_path {str(folder)!r} cannot be opened: {error}. "
            "Choose a folder that you can write to"
        ) from None
    for name in names:
        is_ours = (found := _FOLDER.fullmatch(name)) and int(found[1]) == rank.count
        if not (is_ours or name.startswith(".") or name == "lost+found"):
            raise StoreError(
                f"disk_path {str(folder)!r} holds {name!r}, which belongs to no rank of this "
                "engine; remove it, or choose an empty folder"
            )
    return folder / f"replica-{rank.replica}-rank-{rank.index}-of-{rank.count}"


def weight_files(path: Path) -> list[tuple[str, int, int]]:
    """Local weights have no commit, so their files' names, sizes and times stand in."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    weights = [one for one in files if one.suffix in _WEIGHT_SUFFIXES and one.is_file()]
    return [(one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in weights]
