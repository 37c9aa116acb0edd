"""A row's pictures, as functions that decode them only when they are needed."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlreason.data.read.files import is_blank
from rlreason.errors import RLReasonError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image


def lazy_images(cell: Any, folder: Path, where: str) -> tuple[Callable[[], Image], ...]:
    """`cell` holds one picture or a list. Each is a path relative to `folder`, bytes, or a struct with either."""
    entries = cell if isinstance(cell, list) else [cell]
    return tuple(functools.partial(_decode, _locate(e, folder, where), where) for e in entries if not is_blank(e))


def _locate(entry: Any, folder: Path, where: str) -> Path | bytes:
    if isinstance(entry, dict):
        entry = entry.get("bytes") or entry.get("path") or entry.get("image")
    if isinstance(entry, bytes):
        return entry
    if not isinstance(entry, str) or "://" in entry or entry.startswith("data:"):
        raise RLReasonError(f"{where}: an image must be a file's path or bytes; URLs are not fetched, so save it.")
    path = (folder / entry.strip()).absolute()
    try:
        path.open("rb").close()
    except (OSError, ValueError):
        raise RLReasonError(f"{where}: no image file {entry[:200]!r}; paths are relative to {folder}.") from None
    return path


def _decode(picture: Path | bytes, where: str) -> Image:
    pillow = import_extra("PIL.Image", "vision")
    try:
        with pillow.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture) as stored:
            upright = import_extra("PIL.ImageOps", "vision").exif_transpose(stored)
            upright = _in_8_bits(upright, pillow).convert("RGBA")
    except (OSError, pillow.DecompressionBombError) as error:
        raise RLReasonError(f"{where}: the image cannot be decoded ({error}); save it as PNG or JPEG.") from error
    # Dropping the alpha channel would leave a transparent diagram black on black.
    return pillow.alpha_composite(pillow.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _in_8_bits(picture: Image, pillow: Any) -> Image:
    """Pillow scales deep colour itself, but clips deep grey at 255."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    import numpy as np

    stored = np.asarray(picture)
    values = np.nan_to_num(stored.astype(np.float64), posinf=0, neginf=0)
    # Files of 32-bit numbers state no range, so theirs is the first usual one that holds them.
    tops = [65535] if picture.mode.startswith("I;16") else [1, 255, 65535] if picture.mode == "F" else [255, 65535]
    low = min(values.min(), 0)
    top = next((top for top in tops if values.max() <= top), values.max())
    grey = pillow.fromarray(np.rint((values - low) * 255 / (top - low)).astype(np.uint8))
    if (clear := picture.info.get("transparency")) is not None:
        grey.putalpha(pillow.fromarray((stored != clear).astype(np.uint8) * 255))
    return grey
