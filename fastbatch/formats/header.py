"""The JSON header of a saved store: its format number, its checksum, its limits and its errors."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

FORMAT = 2
KEY = "fastbatch"  # in safetensors' metadata
# Parsing takes about 100 bytes for each item, so these bound the memory that a header can cost.
MAX_BYTES, MAX_ITEMS = 2**26, 2**22
Path: TypeAlias = "str | os.PathLike[str]"
Header: TypeAlias = dict[str, Any]


def signed(header: Header) -> str:
    """Return the header as text, with its checksum."""
    return _text({**header, "crc32": _checksum(header)})


def _text(header: Header) -> str:
    return json.dumps(header, sort_keys=True, separators=(",", ":"))


def _checksum(header: Header) -> int:
    return zlib.crc32(_text({k: v for k, v in header.items() if k != "crc32"}).encode())


def require_limits(nbytes: int, text: str = "") -> None:
    """Raise if a header of this size and text is too large. That needs no parsing."""
    items = sum(map(text.count, ",:[{"))
    for count, most, unit in (nbytes, MAX_BYTES, "bytes"), (items, MAX_ITEMS, "items"):
        if count > most:
            raise ValueError(f"its header has {count:,} {unit}, and the limit is {most:,}")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in the block into a `ValueError` that names the file."""
    try:
        yield
    except (ImportError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a damaged header can make any step fail, in any way
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"Cannot load {os.fspath(path)}: {cause.rstrip('.')}.") from error


def parsed(text: str) -> tuple[Header, Header]:
    """Return our header, and safetensors' entries for the tensors."""
    require_limits(0, text)
    try:
        entries = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its header is corrupt: {error}") from None
    metadata = entries.pop("__metadata__", {})
    if KEY not in metadata:
        raise ValueError("it is a safetensors file, but not a saved store")
    require_limits(0, metadata[KEY])  # whose punctuation may have been escaped
    header = json.loads(metadata[KEY])
    if header["format"] > FORMAT:
        raise ValueError(
            f"it has format {header['format']}, and this fastbatch reads up to {FORMAT}. "
            "Upgrade fastbatch"
        )
    if header["crc32"] != _checksum(header):
        raise ValueError("its header is corrupt: the checksum differs")
    return header, entries
