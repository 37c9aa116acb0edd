"""Files to rows. Values stay as they were written: no type is inferred for a column."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import logging
import lzma
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rlreason.errors import RLReasonError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place in the file, such as "line 12"

MAX_LINE_CHARACTERS = 2**24
MAX_NESTING = 64
BATCH_ROWS = 128  # few, because a row may hold long reasoning traces
_MAX_TITLE_LINES = 20
_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep; flatten them."

_log = logging.getLogger(__name__)


def column_key(name: str) -> str:
    """The form in which column names are compared: "Ground Truth " is "ground_truth"."""
    return "_".join(name.casefold().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {} or value != value  # data frames write NaN for an empty cell


def is_readable(path: Path) -> bool:
    return _endings(path)[0] in _FORMATS


def read_rows(path: Path, headers: Collection[str]) -> Rows:
    """The rows of a file that are not empty. A CSV's header is the line that has most of the folded `headers`."""
    ending, compression = _endings(path)
    if ending not in _FORMATS:
        raise RLReasonError(
            f"{path}: the file's ending names no format that can be read; save it as {', '.join(_FORMATS)}, "
            f"optionally compressed as {', '.join(_DECOMPRESSORS)}."
        )
    try:
        with _DECOMPRESSORS.get(compression, open)(path, "rb") as stream:
            for place, row in _FORMATS[ending](stream, path, headers):
                if not all(map(is_blank, row.values())):
                    yield place, row
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise RLReasonError(f"{path}: cannot be read ({error}); check that it is whole and named rightly.") from error


def _endings(path: Path) -> tuple[str, str]:
    """The format's ending, and the compression's if there is one."""
    *_, inner, outer = "", "", *(suffix.strip().lower() for suffix in path.suffixes)
    return (inner, outer) if outer in _DECOMPRESSORS else (outer, "")


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


def _lines(stream: IO[bytes], path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    # Bytes that do not decode are let through as surrogates, so that the message can name their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
            if len(line) == limit:
                raise RLReasonError(
                    f"{path}, line {number}: a line must have fewer than {limit:,} characters; "
                    "write one row a line, or name a JSON array .json."
                )
            try:
                line.encode()
            except UnicodeEncodeError:
                raise RLReasonError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8.") from None
            yield line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks


class _SpeltFloat(float):
    """A number such as 1.50 or 1e3, which prints as it was written."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _parse_float(spelling: str) -> float:
    if repr(number := float(spelling)) == spelling:
        return number
    spelt = _SpeltFloat(number)
    spelt.spelling = spelling
    return spelt


_JSON = json.JSONDecoder(parse_float=_parse_float, strict=False)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        value = _JSON.decode(text.rstrip())
        if "\\ud" in text or "\\uD" in text:  # half a surrogate pair would stop the tokenizer
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise RLReasonError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: the JSON is broken or cut off "
            f"({error.msg.removesuffix(' at')}); mend or remove the row."
        ) from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RLReasonError(f"{path}, line {first_line}: {half} is only half a character; remove it.") from None
    except RecursionError:
        raise RLReasonError(f"{path}, line {first_line}: {_TOO_DEEP}") from None
    except ValueError:
        raise RLReasonError(f"{path}, line {first_line}: a number has too many digits; put it in quotes.") from None
    if isinstance(value, dict | list) and text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
            level = [member for member in members if isinstance(member, dict | list)]
        if level:
            raise RLReasonError(f"{path}, line {first_line}: {_TOO_DEEP}")
    return value


def _json_values(lines: Iterator[str], path: Path, headers: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Both JSON and JSON Lines go by both endings, so the content tells them apart."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(filled, 2))
    if not head:
        return
    (first, opening), (last, _) = head[0], head[-1]
    if last > first and opening.lstrip().startswith("{") and not opening.rstrip().endswith(("{", "[", ",")):
        for number, line in itertools.chain(head, filled):
            yield f"line {number}", _decode(line, path, number)
        return
    text = ("\n" * (last - first - 1)).join(line for _, line in head) + "".join(lines)
    document = _decode(text, path, first)
    if isinstance(document, dict) and all(map(_is_numbered, document.values())):  # pandas' default: column by column
        numbers = dict.fromkeys(itertools.chain(*document.values()))
        document = [{name: cells.get(number) for name, cells in document.items()} for number in numbers]
    if isinstance(document, dict) and not any(column_key(key) in headers for key in document):
        arrays = [value for value in document.values() if value and isinstance(value, list)]
        if all(isinstance(value, dict) for value in document.values()):
            yield from ((f"record {name!r}", record) for name, record in document.items())
            return
        if len(arrays) == 1 and isinstance(arrays[0][0], dict):  # {"version": 1, "data": [...]}
            document = arrays[0]
    if isinstance(document, list):
        yield from ((f"item {number}", item) for number, item in enumerate(document, 1))
    else:
        yield f"line {first}", document


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdigit, value))


def _read_json(stream: IO[bytes], path: Path, headers: Collection[str]) -> Rows:
    limit = -1 if _endings(path)[0] == ".json" else MAX_LINE_CHARACTERS  # an array is often one long line
    for place, value in _json_values(_lines(stream, path, limit), path, headers):
        if isinstance(value, dict):
            yield place, value
        elif value is not None:
            raise RLReasonError(f'{path}, {place}: a row must be an object, such as {{"prompt": ..., "answer": ...}}.')


def _split_header(line: str) -> tuple[str, list[str]]:
    """A line's separator and names, if it is read as a header. The rows' own punctuation would mislead the sniffer."""
    line, separator = line[:4096], ","
    with contextlib.suppress(csv.Error):  # a single column
        separator = csv.Sniffer().sniff(line, delimiters=",;\t|").delimiter
    return separator, [
        column_key(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _read_csv(stream: IO[bytes], path: Path, headers: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = _lines(stream, path)
    if not (head := list(itertools.islice(lines, _MAX_TITLE_LINES + 1))):
        return
    separators, names = zip(*map(_split_header, head), strict=True)
    top = max(range(len(head)), key=lambda i: (sum(name in headers for name in names[i]), any(names[i])))
    if any(map(any, names[:top])):
        _log.info("%s: the header is on line %d; what stands above it is taken for a title.", path, top + 1)
    body = itertools.chain(head[top:], lines)
    reader = csv.reader(body, delimiter=separators[top], skipinitialspace=True, strict=True)
    number = top + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        if len(set(filter(None, header))) < sum(map(bool, header)):
            raise RLReasonError(f"{path}, line {number}: two columns have the same name; rename one.")
        number = top + reader.line_num + 1
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != header:  # files that were joined repeat their header
                if len(cells) < width or any(stripped[len(header) :]):
                    raise RLReasonError(
                        f"{path}, line {number}: the row has {len(cells)} cells and the header {len(header)}; "
                        f"complete the row, and put cells that contain {separators[top]!r} in quotes."
                    )
                yield f"line {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            number = top + reader.line_num + 1
    except csv.Error as error:
        raise RLReasonError(
            f"{path}, line {number}: the row is broken or cut off ({error}); close its quotes, and double inner ones."
        ) from None


def arrow_rows(batches: Iterable[Any]) -> Rows:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _read_parquet(stream: IO[bytes], path: Path, headers: Collection[str]) -> Rows:
    import pyarrow.parquet

    source = io.BytesIO(stream.read()) if _endings(path)[1] else stream  # Parquet is read from its end
    try:
        file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)  # not a row group at once
        yield from arrow_rows(file.iter_batches(batch_size=BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise OSError(error) from error


_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
_FORMATS = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
