"""Checks that each C++ file includes only what folders.ini allows its folder.

Usage: check_includes.py FOLDERS_INI FILE...    Paths are relative to the repository's root.
"""

import configparser
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def problems_in_rules(allowed: dict[str, list[str]]) -> Iterator[str]:
    """A folder may name only folders that stand before it, which rules out cycles."""
    earlier: set[str] = set()
    for folder, others in allowed.items():
        for other in others:
            if other not in earlier:
                yield f"[{folder}] includes {other}, which is not a folder listed before it"
        earlier.add(folder)


def problems_in_file(path: str, allowed: dict[str, list[str]]) -> Iterator[str]:
    folder = str(PurePosixPath(path).parent)
    if folder not in allowed:
        yield f"{path}: its folder is not listed; say what it holds and what it may include"
        return
    for header in _INCLUDE.findall(Path(path).read_text(encoding="utf-8")):
        # Libraries' headers, generated headers and the public ones are not named from the root.
        other = str(PurePosixPath(header).parent)
        if Path(header).is_file() and other != folder and other not in allowed[folder]:
            yield f"{path} includes {header}, but {folder} may not include {other}"


def main(rules_file: str, *paths: str) -> int:
    rules = configparser.ConfigParser()
    rules.read_string(Path(rules_file).read_text(encoding="utf-8"))
    allowed = {folder: rules[folder]["includes"].split() for folder in rules.sections()}
    problems = list(problems_in_rules(allowed))
    for path in paths:
        problems += problems_in_file(path, allowed)
    for problem in problems:
        print(f"{rules_file}: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
