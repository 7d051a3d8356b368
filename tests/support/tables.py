"""Reads the tables in docs/."""

import re

from support.apiserver import ROOT


def rows(page: str, heading: str) -> list[list[str]]:
    """Of all the page's tables whose first column has this heading."""
    tables = re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    cells = [[[cell.strip() for cell in line[1:-1].split(" | ")] for line in table.splitlines()] for table in tables]
    found = [row for table in cells if table[0][0] == heading for row in table[2:]]
    assert found, f"docs/{page} has no table that begins with {heading}"
    return found


def names_in(cell: str) -> list[str]:
    """One that begins with a dot is a sibling of the first."""
    names = re.findall(r"`([^`]+)`", cell)
    return [names[0].rpartition(".")[0] + name if name.startswith(".") else name for name in names]


def first_column(page: str, heading: str) -> list[str]:
    return [name for row in rows(page, heading) for name in names_in(row[0])]
