"""Writes the figures of docs/performance.json into the README, the docs and the chart.

A page takes a table between `<!-- figures: NAME -->` and `<!-- end -->`. `suite/tables.py` has the names.
"""

import argparse
import re
import sys
from pathlib import Path

from suite import chart, results
from suite.tables import TABLES

ROOT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated_files() -> dict[Path, str]:
    """Returns what each page and the chart should hold."""
    found = results.load(ROOT / "docs/performance.json")
    files = {ROOT / "docs/performance.svg": chart.draw(found)}
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        files[page] = _BLOCK.sub(lambda block: f"{block[1]}{TABLES[block[2]](found)}\n{block[3]}", text)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a file is out of date"
    )
    check = parser.parse_args().check
    for path, text in generated_files().items():
        if path.read_text(encoding="utf-8") != text:
            if check:
                sys.exit(f"{path.relative_to(ROOT)} is out of date. Run `make figures`.")
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
