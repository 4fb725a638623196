"""The manual's tables are the code's."""

from pathlib import Path

from kvflow import lifecycle, placement

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]


def test_every_place_is_listed_with_its_moves():
    listed = {row[0]: set(row[2].split(", ")) - {""} for row in ROWS if len(row) == 3}
    for place, onward in placement.TABLE.items():
        assert listed[place] == onward - {"draining"}


def test_every_edge_is_listed():
    for edge in lifecycle.TABLE:
        [row] = [row for row in ROWS if len(row) == 4 and f"`{edge.event}`" in row[1]]
        assert (row[0], row[2]) == (", ".join(edge.sources), f"`{edge.handler}`")
        assert edge.destination in row[3]
