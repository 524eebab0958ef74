"""Reads a table of sentences and their classes, as people and spreadsheets save one."""

import codecs
import csv
import io
from pathlib import Path

Example = tuple[str, int]


def read_examples(path: Path) -> list[Example]:
    """Two columns, text and a class number: comma-separated in a .csv file, else tab-separated.

    The first row may be a header, and blank rows are skipped. Raises ValueError naming a bad line.
    """
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.StringIO(raw.decode("utf-16" if is_utf16 else "utf-8-sig"), newline="")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: not UTF-8; save the file as UTF-8") from None
    if path.suffix.lower() == ".csv":
        rows = csv.reader(text)
    else:  # In a TSV file, a quotation mark is part of the sentence.
        rows = csv.reader(text, delimiter="\t", quoting=csv.QUOTE_NONE)

    examples = []
    is_first = True
    for row in rows:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if not cells:
            continue
        if len(cells) == 2 and cells[0] and cells[1].isdecimal():
            examples.append((cells[0], int(cells[1])))
        elif not (is_first and len(cells) == 2 and cells[1][0].isalpha()):
            raise ValueError(f"{path}:{rows.line_num}: expected text and a class number, not {row}")
        is_first = False
    if not examples:
        raise ValueError(f"{path}: no examples")
    return examples
