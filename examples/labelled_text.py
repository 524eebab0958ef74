"""Reads a table of sentences and their classes, as people and spreadsheets save one."""

import csv
import io
import json
import re
from contextlib import suppress
from pathlib import Path

Example = tuple[str, int]

TEXT = re.compile(r"text|sentence|review", re.IGNORECASE)
LABEL = re.compile(r"labels?|class|target|sentiment", re.IGNORECASE)
NUMBER = re.compile(r"(\d+)(?:[.,]0{1,2})?")
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


def read_rows(path: Path) -> dict[int, list[str]]:
    """The rows that are not empty, by line, in the dialect that finds a number in most of them."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: not UTF-8; save the file as UTF-8") from None
    readings = []
    # Spreadsheets quote cells. In other TSV files, a quotation mark is part of the sentence.
    for delimiter, quoting in [
        *((each, csv.QUOTE_MINIMAL) for each in "\t;,|"),
        ("\t", csv.QUOTE_NONE),
    ]:
        rows = csv.reader(io.StringIO(text, ""), delimiter=delimiter, quoting=quoting, strict=True)
        with suppress(csv.Error):
            lines = [(rows.line_num, [" ".join(cell.split()) for cell in row]) for row in rows]
            readings.append({line: row for line, row in lines if any(row)})
    return max(
        readings,
        key=lambda rows: sum(any(map(NUMBER.fullmatch, r)) for r in rows.values()),
        default={},
    )


def read_examples(path: Path) -> list[Example]:
    """Takes a text and a class number from each row. Raises ValueError naming a bad line.

    A header names the two columns, such as "text" and "label". A title may stand above it, and a
    total below the rows.
    """
    rows, columns, width = read_rows(path), [0, 1], 2
    for line, row in rows.items():
        if any(map(NUMBER.fullmatch, row)):
            break
        named = [i for name in (TEXT, LABEL) for i, cell in enumerate(row) if name.fullmatch(cell)]
        if len(named) == 2:
            rows, columns, width = {n: r for n, r in rows.items() if n > line}, named, len(row)
            break

    examples: list[Example] = []
    for line, row in rows.items():
        text, label = ([*row, *[""] * width][column] for column in columns)
        number = NUMBER.fullmatch(label)
        if any(map(TOTAL.fullmatch, row)) and line == max(rows):
            if not number or int(number[1]) in (len(examples), sum(n for _, n in examples)):
                break
            raise ValueError(
                f"{path}:{line}: {row} may be a total or an example; remove or move it"
            )
        if not (text and number) or any(row[width:]):
            raise ValueError(
                f"{path}:{line}: expected text and a class number, or a header of the columns "
                f'"text" and "label", not {row}'
            )
        examples.append((text, int(number[1])))
    if not examples:
        raise ValueError(f"{path}: no examples")
    return examples
