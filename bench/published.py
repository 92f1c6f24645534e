"""The ratios that docs/benchmarks.md gives, to print beside the measured ones."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def ratio(section, column, *row):
    """Return the figure under `column`, in the row that starts with these cells; or None. An empty
    first cell stands for the one above it."""
    text = PAGE.read_text("utf-8").partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([x.strip() for x in y.split("|")[1:-1]] for y in table.splitlines())
        name = ""
        for cells in rows:
            name = cells[0] or name
            if column in header and (name, *cells[1 : len(row)]) == row:
                figure = re.search(r"[\d.]+", cells[header.index(column)])
                return figure and float(figure[0])
    return None


def name_of(workload):
    names = {"imdb-bigrams": "imdb, bigrams", "nsmc-chars": "nsmc, characters 1–3"}
    return (names | {"rcv1-shaped": "rcv1-shaped, generated"}).get(workload, workload)
