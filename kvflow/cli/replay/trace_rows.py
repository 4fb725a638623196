"""Splits a trace file into rows, whether it holds JSON lines, a JSON array or a table."""

from __future__ import annotations

import csv
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from kvflow.textfile import TextFile, begins, quoted

MAX_LINE_CHARACTERS = 2**24
MAX_CONVERSATION_CHARACTERS = 2**29
MAX_TITLE_LINES = 100

_CHUNK = 2**16
_REMARKS = ("#", "//", "```")
_ERROR_CELL = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+[,;\t|])")  # A spreadsheet's, and so no remark.


@attrs.frozen(eq=False)
class Form:
    name: str
    ticks_per_second: int | None
    """Of a timestamp that is a number. None if it should be a date."""
    tokens_per_id: int = 512


MOONCAKE, AZURE, BURSTGPT = Form("Mooncake's", 1000), Form("Azure's", None), Form("BurstGPT's", 1)
BAILIAN, CONVERSATION = Form("Bailian's", 1, 16), Form("an agent conversation's", 1)

_COLUMNS = {
    "timestamp": "timestamp",
    "hashids": "hash_ids",
    **dict.fromkeys(["inputlength", "contexttokens", "requesttokens"], "input_length"),
    **dict.fromkeys(["outputlength", "generatedtokens", "responsetokens"], "output_length"),
}
_TELLTALES = {
    **dict.fromkeys(["contexttokens", "generatedtokens"], AZURE),
    **dict.fromkeys(["requesttokens", "responsetokens"], BURSTGPT),
    "parentchatid": BAILIAN,
}
_REQUIRED = {
    "timestamp": "timestamp",
    "input_length": "input_length (or ContextTokens, or Request tokens)",
    "output_length": "output_length (or GeneratedTokens, or Response tokens)",
}
_SEPARATORS = ",;\t| "
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{\]]|$))')
_GAP = re.compile(r"[\s,\ufeff\x1e]*")
_FORMATS = (
    "JSON lines with timestamp, input_length, output_length and hash_ids (Mooncake, Bailian), a "
    "CSV with TIMESTAMP, ContextTokens and GeneratedTokens (Azure) or with Timestamp, Request "
    "tokens and Response tokens (BurstGPT), or a JSON object with requests (an agent conversation)"
)


@attrs.frozen
class Row:
    """One request's fields under Mooncake's names, or a conversation's `pairs`.

    `separator` is "" in JSON.
    """

    line: int
    fields: dict[str, Any]
    separator: str
    form: Form


@functools.lru_cache(maxsize=256)
def _squeeze(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def squeezed(name: str) -> str:
    """A field's name, without its letter case, spaces and punctuation."""
    return _squeeze(name[:100])


def _row(file: TextFile, line: int, pairs: Iterable[tuple[str, Any]], separator: str) -> Row:
    fields: dict[str, Any] = {}
    form = MOONCAKE
    for spelling, value in pairs:
        name = squeezed(spelling)
        if name == "requests" and not separator:
            return Row(line, {"pairs": pairs}, separator, CONVERSATION)
        form = _TELLTALES.get(name, form)
        if column := _COLUMNS.get(name):
            if column in fields and fields[column] != value:
                raise file.error(line, f"{column} is given twice, with different values; keep one")
            fields[column] = value
    for column, description in _REQUIRED.items():
        if fields.get(column) in (None, ""):
            raise file.error(line, f"{description} is missing")
    return Row(line, fields, separator, form)


def _cells(text: str, separator: str) -> list[str]:
    reader = csv.reader([text.strip("\n")], delimiter=separator, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(reader, [])]


def _header(text: str) -> tuple[list[str], str] | None:
    for separator in _SEPARATORS:
        try:
            cells = _cells(text[:_CHUNK], separator)
        except csv.Error:
            continue
        known = sum(squeezed(cell) in _COLUMNS for cell in cells)
        # Words in a title must not pass for a header whose columns are set apart by spaces.
        if known >= 2 and (separator != " " or known == len(cells)):
            return cells, separator
    return None


def _whole_line(file: TextFile, line: int, start: str = "") -> str:
    text = start if start.endswith("\n") else start + file.text.readline(MAX_LINE_CHARACTERS + 1)
    if len(text) > MAX_LINE_CHARACTERS:
        cause = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters"
        raise file.error(line, f"{cause}, and {begins(text)}")
    return text


def read_rows(file: TextFile) -> Iterator[Row]:
    """The file's rows. The first line that is JSON or a header decides its format."""
    line, titles, first = 0, 0, ""
    while titles <= MAX_TITLE_LINES and (text := file.text.readline(_CHUNK)):
        line += 1
        if _JSON_START.match(text):
            return _json_rows(file, line, text)
        text = _whole_line(file, line, text)
        if not text.startswith(_REMARKS) and re.search(r'"\s*:.*\}', text[:1000]):
            raise file.error(line, f"not valid JSON: {quoted(text.strip())}")
        if header := _header(text):
            return _table_rows(file, line, *header)
        titles += bool(text.strip())
        first = first or text.strip()
    if not titles:
        return iter(())
    raise file.error(
        1,
        f"this is not a trace: {begins(first)}; give {_FORMATS}. Save a spreadsheet or a Parquet "
        "file as CSV, unpack a zip archive, and for a Git LFS pointer run `git lfs pull`",
    )


def _table_rows(file: TextFile, line: int, header: list[str], separator: str) -> Iterator[Row]:
    _row(file, line, ((name, True) for name in header), separator)
    while text := _whole_line(file, line := line + 1):
        if (text.startswith(_REMARKS) and not _ERROR_CELL.match(text)) or text.isspace():
            continue
        first = line
        while text.count('"') % 2 and len(text) < _CHUNK and (more := _whole_line(file, line + 1)):
            text, line = text + more, line + 1  # A quoted cell holds a line break.
        try:
            cells = _cells(text.lstrip("\ufeff"), separator)
        except csv.Error as error:
            raise file.error(first, f"not valid CSV: {error}") from None
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            cause = f"{len(cells)} cells under {len(header)} column names"
            raise file.error(first, f"{cause}; put quotes round cells that hold {separator!r}")
        yield _row(file, first, zip(header, cells, strict=False), separator)


def _json_rows(file: TextFile, line: int, text: str) -> Iterator[Row]:
    """Objects one after another, in an array or not, however they are spread over lines."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    position, in_array = 0, False
    while True:
        gap = _GAP.match(text, position)
        start = gap.end() if gap else position
        line += text.count("\n", position, start)
        position = start
        # Three characters are enough to tell a remark from anything else.
        if len(text) - position < 3 and (more := file.text.read(_CHUNK)):
            text, position = text[position:] + more, 0
            continue
        if position == len(text):
            if in_array:
                raise file.error(line, "the file ends inside a JSON array; it was cut off")
            return
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        if text.startswith(_REMARKS, position):
            position = text.find("\n", position)
            if position < 0:
                _whole_line(file, line)
                text, position = "\n", 0
            continue
        if text[position] != "{":
            found = quoted(text[position : position + 80].partition("\n")[0])
            raise file.error(line, f"expected a JSON object, not {found}")
        try:
            pairs, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # The object may only be incomplete. Doubling keeps the retries linear in its size.
            pending = len(text) - position
            cut_short = "\n" not in text[error.pos :]
            whole = '"requests"' in text[position : position + _CHUNK].lower()
            most = MAX_CONVERSATION_CHARACTERS if whole else MAX_LINE_CHARACTERS
            if cut_short and pending > most:
                what = "conversation" if whole else "request"
                cause = f"the {what} is longer than {most:,} characters"
                raise file.error(line, cause) from None
            if cut_short and (more := file.text.read(max(_CHUNK, pending))):
                text, position = text[position:] + more, 0
                continue
            line += text.count("\n", position, error.pos) if whole else 0
            raise file.error(line, f"not valid JSON: {error.msg.removesuffix(' at')}") from None
        except (RecursionError, ValueError):
            raise file.error(line, "a value is nested too deeply or has too many digits") from None
        yield _row(file, line, pairs, "")
        line += text.count("\n", position, end)
        position = end
