"""Reads numbers as people type, paste and pipe them. Text that can be read two ways is an error."""

import dataclasses
import math
import re

import numpy as np

COMMAS = ("separator", "decimal", "thousands")

_PLAIN = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | dict.fromkeys("\N{BYTE ORDER MARK}\N{ZERO WIDTH SPACE}\N{LEFT-TO-RIGHT MARK}\N{RIGHT-TO-LEFT MARK}", "")
    | {"\N{INFINITY}": "inf", "\N{HORIZONTAL ELLIPSIS}": "..."}
    | {"\N{FULLWIDTH COMMA}": ",", "\N{FULLWIDTH FULL STOP}": "."}
)
_CLOSERS = {"[": "]", "(": ")", "{": "}"}

# What NumPy, PyTorch, JAX and TensorFlow print around the numbers.
_KEYWORD = re.compile(r",\s*(?:dtype|device|grad_fn|requires_grad|shape|weak_type)=(?:\([^()]*\)|[^,()]*)")
_CALL = r"\b(?:(?:np|numpy|jnp|torch|tf)\.)?(?:[Aa]rray|[Tt]ensor|b?float\d+|u?int\d+)"

_NUMBER_WITH_COMMAS = re.compile(
    r"[-+]?(?:\d+,\d+(?:[eE][-+]?\d+)?|[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d*)?|(?:\.\d{3})+,\d+))"
)
# Plain spaces separate numbers, but "1 000" is no pair. No-break and thin spaces are made for grouping digits.
_GROUPED_BY_SPACE = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?: 0\d\d|[\u00a0\u2009\u202f]\d{3})(?!\d)")


@dataclasses.dataclass(frozen=True)
class _Row:
    line: int
    text: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"line {self.line}: {problem}")


def _bracketed(text: str) -> tuple[list[_Row], list[object]]:
    """The insides of the innermost brackets, and their indices in lists nested as the brackets are."""
    rows: list[_Row] = []
    levels: list[list[object]] = [[]]
    opened: list[str] = []
    line, parts = 1, re.split(r"([][(){}])", text)
    for between, bracket in zip(parts[::2], [*parts[1::2], ""], strict=True):
        row = _Row(line, between)
        line += between.count("\n")
        if opened and not bracket:
            raise ValueError(f"{opened[-1]} is never closed, so some numbers may be missing")
        closes = bracket in _CLOSERS.values()
        if closes and (not opened or _CLOSERS[opened.pop()] != bracket):
            raise _Row(line, "").error(f"{bracket} has no matching bracket")
        if closes and not levels[-1]:
            levels.pop()
            levels[-1].append(len(rows))
            rows.append(row)
        elif stray := between.strip().strip(",;").strip():
            raise row.error(f"{stray!r:.40} is outside a row's brackets; pass only numbers, or lists of them")
        elif closes:
            inner = levels.pop()
            levels[-1].append(inner[0] if bracket == ")" and len(inner) == 1 else inner)  # as in array([1, 2])
        if bracket in _CLOSERS:
            opened.append(bracket)
            levels.append([])
    return rows, levels[0]


def _unclear_commas(rows: list[_Row], are_lines: bool) -> list[tuple[_Row, str]]:
    """The words whose commas could be parts of a number. One comma that cannot be shows that all are separators."""
    quoted = [(row, cell) for row in rows for cell in row.text.split('"')[1::2] if _NUMBER_WITH_COMMAS.fullmatch(cell)]
    unclear = []
    for row in rows:
        words = [word for each in re.split(r"""[\s;"']+""", row.text) if (word := each.strip(","))]
        for word in (word for word in words if "," in word):
            if not _NUMBER_WITH_COMMAS.fullmatch(word):
                return quoted
            # A lone 1,2 is a pair, since one logit has no softmax to speak of. Several lines could be a column.
            is_column = are_lines and len(rows) > 1 and word.count(",") == 1
            if len(words) > 1 or is_column or re.search(r",0\d", word):
                unclear.append((row, word))
    return quoted or unclear


def _without_commas(row: _Row, comma: str, has_quotes: bool) -> _Row:
    """The row with its decimal commas as points, or its thousands separators taken out."""

    def rewrite(part: re.Match[str]) -> str:
        if comma == "decimal":
            if "." in part[0]:
                raise row.error("there is a point, but with --comma decimal, numbers have none")
            return re.sub(r"(?<=\d),(?=\d)", ".", part[0])
        text = re.sub(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)", lambda number: number[0].replace(",", ""), part[0])
        if re.search(r"\d,\d", text):
            raise row.error("a comma between digits is no thousands separator")
        return text

    # CSV quotes a number that has commas, and its other commas are separators.
    return _Row(row.line, re.sub(r'"[^"]*"' if has_quotes else r".+", rewrite, row.text))


def _cells(row: _Row, has_tabs: bool) -> list[str]:
    if grouped := _GROUPED_BY_SPACE.search(row.text):
        raise row.error(f"{grouped[0]} could be one number or two; leave out the space, or put a comma before it")
    for separator in ";,\t" if has_tabs else ";,":
        if separator in row.text:
            return [cell.strip() for cell in row.text.split(separator)]
    return row.text.split()


def _number(cell: str, row: _Row) -> float:
    cell = cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] in "\"'" else cell
    try:
        value = float(cell)
    except ValueError:
        if not cell:
            raise row.error("a value is missing; write -inf to leave an entry out") from None
        if re.fullmatch(r"[-+.\deE]+(?:[\s,]+[-+.\deE]+)+", cell):
            raise row.error(f"separators are mixed at {cell!r:.40}; use one kind, and a line for each row") from None
        raise row.error(f"{cell!r:.40} is not a number; pass one .npy file, or numbers with no header") from None
    if math.isinf(value) and "inf" not in cell.lower():
        raise row.error(f"{cell:.40} is beyond float64's range")
    return value


def _numbers(rows: list[_Row], are_lines: bool) -> list[list[float]]:
    has_tabs = are_lines and any("\t" in row.text.strip() for row in rows)  # other tabs only indent
    table = [_cells(row, has_tabs) for row in rows]
    # Tabs may indent and a separator may end a line, but if only some lines have them, values are missing.
    is_indented = all(row.text.startswith("\t") for row in rows)
    is_terminated = all(cells[-1:] == [""] for cells in table)
    numbers = []
    for row, cells in zip(rows, table, strict=True):
        if not any(cells):
            raise row.error("a row is empty")
        start, stop = is_indented and not cells[0], len(cells) - (not cells[-1] and (is_terminated or not are_lines))
        numbers.append([_number(cell, row) for cell in cells[start:stop]])
    return numbers


def read(text: str, comma: str | None = None) -> np.ndarray | list[list[float]]:
    """An array, or a list of rows if they do not make one. `comma` is what a comma between digits means."""
    text = "\n".join(text.translate(_PLAIN).splitlines())
    if "..." in text:
        raise ValueError('"..." stands for numbers that are left out; print them all with x.tolist(), or save a .npy')
    text = _KEYWORD.sub(lambda keyword: "\n" * keyword[0].count("\n"), text).replace("Parameter containing:", "")
    text = re.sub(rf"{_CALL}(?:\(([^][(),]*)\)|(?=\())", lambda call: call[1] or "", text)
    if are_lines := not re.search(r"[][(){}]", text):
        rows = [_Row(*each) for each in enumerate(text.split("\n"), 1) if re.search(r"[^\s,;]", each[1])]
        nesting: list[object] = [*range(len(rows))]
    else:
        rows, nesting = _bracketed(text)
    if not rows:
        raise ValueError("there are no numbers; pass some, pipe them in, or name a .npy file")
    if comma is None and (unclear := _unclear_commas(rows, are_lines)):
        row, word = unclear[0]
        raise row.error(f"{word} could be one number or several; pass --comma separator, decimal or thousands")
    if comma in ("decimal", "thousands"):
        has_quotes = '"' in text
        rows = [_without_commas(row, comma, has_quotes) for row in rows]
    numbers = _numbers(rows, are_lines)
    try:
        return np.array(numbers)[np.array(nesting[0] if len(nesting) == 1 else nesting)]
    except ValueError:
        return numbers
