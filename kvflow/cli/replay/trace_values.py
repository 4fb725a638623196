"""Reads a trace's numbers and dates in their usual spellings. A bad one raises ValueError."""

from __future__ import annotations

import contextlib
import functools
import re
from datetime import datetime, timedelta

from kvflow.textfile import quoted

_SPACING = re.compile(r"(?<=\d)[ '\u2019_\u00a0\u202f](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[-+]?\d{1,30}(\.\d{0,30})?([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_ONE_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_TIME = re.compile(
    r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(:(?P<second>[0-5]\d([.,]\d+)?))?"
    r" ?((?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>(z|utc|gmt)? ?((?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)$"
)
_FILLER = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th|t$)|\bat\b")
_UNMISTAKABLE = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_ORDERS = {
    "day first": ("%d %m %Y", "%d %m %y", "%d %b %y", "%d %B %y"),
    "month first": ("%m %d %Y", "%m %d %y", "%b %d %y", "%B %d %y"),
    "year first": ("%y %m %d", "%y %b %d"),
}


def number(value: object, name: str, separator: str, *, whole: bool) -> float:
    """Read a number. `separator` is the one between the file's columns, or "" in JSON."""
    if isinstance(value, str):
        text = _SPACING.sub("", value.strip())
        if _ONE_MARK.fullmatch(text):
            text = _settle_mark(text, name, separator, whole)
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".")
        if _PLAIN.fullmatch(text):
            return float(text)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30:
        return value
    raise ValueError(f"{name} must be a number, not {quoted(value)}")


def _settle_mark(text: str, name: str, separator: str, whole: bool) -> str:
    """Decide whether the mark in 1,234 or 1.234 groups thousands or starts a fraction."""
    mark, commas_group = text[-4], separator == ","
    if mark == "," and commas_group:
        return text.replace(mark, "")
    if whole and not text.endswith("000") and (mark == "," or separator == ";"):
        return text.replace(mark, "")
    if not whole and mark == "." and separator in (",", ""):
        return text
    raise ValueError(
        f"{name} {quoted(text)} is ambiguous: {mark!r} may mark thousands or decimals; "
        "write it without a thousands mark"
    )


def is_number(value: object) -> bool:
    """Whether a timestamp is a number rather than a date."""
    if not isinstance(value, str):
        return True
    text = _SPACING.sub("", value.strip())
    return bool(_PLAIN.fullmatch(text.replace(",", ".")) or _GROUPED.fullmatch(text))


@functools.lru_cache(maxsize=64)
def _days(text: str) -> dict[str, datetime]:
    """The day that `text` names in each order of fields that fits it."""
    words = " ".join(re.findall(r"\d+|[a-z]+", _FILLER.sub("", text)))
    days: dict[str, datetime] = {}
    for order, formats in _ORDERS.items():
        for form in _UNMISTAKABLE + formats:
            with contextlib.suppress(ValueError):
                days.setdefault(order, datetime.strptime(words, form))
    return days


def _moments(text: str) -> tuple[dict[str, datetime], bool]:
    """The readings of a date and time, in UTC if it has a zone, and whether it has one."""
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        offset = moment.utcoffset()
        moment = moment.replace(tzinfo=None) - (offset or timedelta())
        return dict.fromkeys(_ORDERS, moment), offset is not None
    text = " ".join(text.lower().split())
    time = _TIME.search(text)
    if time is None:
        return _days(text), False
    hour = int(time["hour"])
    if hour > (12 if time["half"] else 23):
        return {}, False
    if time["half"]:
        hour = hour % 12 + (12 if time["half"] == "p" else 0)
    seconds = float((time["second"] or "0").replace(",", "."))
    clock = timedelta(hours=hour, minutes=int(time["minute"]), seconds=seconds)
    offset = timedelta(hours=int(time["hours"] or 0), minutes=int(time["minutes"] or 0))
    clock += offset if time["sign"] == "-" else -offset
    days = _days(text[: time.start()].strip())
    readings = {order: day + clock for order, day in days.items() if 1 < day.year < 9999}
    return readings, bool(time["zone"])


class Calendar:
    """Turns one file's dates into seconds since its first.

    It follows every order of day, month and year that has fitted so far, so 01/02/2024 is an
    error only once the choice would change a result.
    """

    def __init__(self) -> None:
        self._starts: dict[str, datetime] = {}
        self._zoned = False

    def seconds(self, text: str) -> float:
        moments, zoned = _moments(text.strip()) if len(text) < 100 else ({}, False)
        remedy = "write dates as 2024-01-31 18:17:03.5"
        if not moments:
            raise ValueError(f"timestamp {quoted(text)} is not a date and time; {remedy}")
        if not self._starts:
            self._starts, self._zoned = moments, zoned
        if zoned != self._zoned:
            raise ValueError("some timestamps have a time zone and some do not; give all or none")
        self._starts = {order: at for order, at in self._starts.items() if order in moments}
        if not self._starts:
            raise ValueError(f"{quoted(text)} orders day and month unlike earlier rows; {remedy}")
        readings = {moments[order] - start for order, start in self._starts.items()}
        if len(readings) > 1:
            orders = " or ".join(self._starts)
            raise ValueError(f"timestamp {quoted(text)} is ambiguous: {orders}; {remedy}")
        return readings.pop().total_seconds()
