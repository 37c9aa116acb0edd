"""Long cells wait in a temporary file, as JSON, so that memory follows the columns that a run reads."""

import functools
import json
import os
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import IO, Any, NamedTuple

from rlreason.data.read.files import Row, column_key
from rlreason.errors import RLReasonError

LONG_CELL = 512  # characters


class _StoredCell(NamedTuple):
    store: "CellStore"
    offset: int
    size: int


class CellStore:
    """The long cells of one source. Its file has no name, so nothing is left behind however the process ends."""

    def __init__(self, kept: Collection[str]) -> None:
        self._kept = kept  # the normalised names of columns that are held in memory in any case

    @functools.cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # a buffer that could not be written is not tried again
        return file

    def offload(self, row: Row) -> Row:
        """Write the row's long cells to the file, and return a row that reads them from there."""
        stored = {}
        for key, value in row.items():
            text = _long_json(value)
            if text and column_key(key) not in self._kept:
                stored[key] = self._write(text.encode())
        return _StoredRow(row | stored) if stored else row

    def _write(self, data: bytes) -> _StoredCell:
        try:
            cell = _StoredCell(self, self.file.tell(), len(data))
            self.file.write(data)
            self.file.flush()
        except OSError as error:
            raise RLReasonError(
                f"The data's long columns cannot be kept in a temporary file ({error}); "
                "free some space, or name another folder in the environment variable TMPDIR."
            ) from error
        return cell


def _long_json(value: Any) -> str | None:
    """Return a cell as JSON, or None if it is short or JSON would not give it back as it is."""
    if isinstance(value, str):
        return json.dumps(value) if len(value) > LONG_CELL else None
    if not isinstance(value, list | dict):
        return None
    text = json.dumps(value, default=lambda _: None, skipkeys=True)
    return text if len(text) > LONG_CELL and json.loads(text) == value else None


@functools.lru_cache(maxsize=1)  # the completions of a group ask for the same cell in turn, and share one copy
def _read(cell: _StoredCell) -> Any:
    return json.loads(os.pread(cell.store.file.fileno(), cell.size, cell.offset))


class _StoredRow(dict[str, Any]):
    """A row that reads its long cells when they are asked for. Its copies are plain dictionaries."""

    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return _read(value) if isinstance(value, _StoredCell) else value

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(row)`, `**row`, `|` and `copy` go through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __eq__(self, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return dict(self) != other

    def pop(self, key: str, *default: Any) -> Any:
        if key in self:
            self[key] = self[key]
        return super().pop(key, *default)

    # Unlike dict's own, these go through `__getitem__`.
    get = Mapping.get  # type: ignore[assignment]
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]
    setdefault = MutableMapping.setdefault
    popitem = MutableMapping.popitem
