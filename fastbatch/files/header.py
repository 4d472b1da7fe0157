"""The JSON header of a saved store: its format number, its checksum, and its errors."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

import torch

from .folders import resolved

FORMAT = 2  # a store that format 1 can hold is still saved in that
_TORCH_SAVE = b"PK\x03\x04"
KEY = "fastbatch"  # in safetensors' metadata
Path: TypeAlias = "str | os.PathLike[str]"
Header: TypeAlias = dict[str, Any]


def safetensors() -> ModuleType:
    try:
        import safetensors  # noqa: PLC0415
    except ImportError as error:
        raise ImportError(
            'Saved stores need safetensors: pip install "safetensors>=0.8".'
        ) from error
    if not hasattr(safetensors, "TensorSpec"):
        raise ImportError(f"Saved stores need safetensors 0.8, not {safetensors.__version__}.")
    return safetensors


def signed(header: Header) -> str:
    """Return the header as text, with its checksum."""
    return _text({**header, "crc32": _checksum(header)})


def _text(header: Header) -> str:
    return json.dumps(header, sort_keys=True, separators=(",", ":"))


def _checksum(header: Header) -> int:
    return zlib.crc32(_text({k: v for k, v in header.items() if k != "crc32"}).encode())


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Header]]:
    """Yield the open file and its header. Whatever is wrong with them becomes a `ValueError`."""
    library, name = safetensors(), os.fspath(resolved(path))
    if os.path.isdir(name):
        raise IsADirectoryError(f"{name} is a folder, not a saved store.")
    with open(name, "rb") as raw:  # also for Python's own errors, which name the file
        start = raw.read(len(_TORCH_SAVE))
    try:
        with library.safe_open(name, "pt") as file:
            yield file, _parsed(file.metadata() or {})
    except (ImportError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a damaged header can make any step fail, in any way
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        if start == _TORCH_SAVE:
            cause = "it is a zip archive, as torch.save writes. Open that with torch.load"
        raise ValueError(f"Cannot load {name}: {cause.rstrip('.')}.") from error


def _parsed(metadata: dict[str, str]) -> Header:
    if KEY not in metadata:
        raise ValueError("it is a safetensors file, but not a saved store")
    header = json.loads(metadata[KEY])
    if header["format"] > FORMAT:
        raise ValueError(
            f"it has format {header['format']}, and this fastbatch reads up to {FORMAT}. "
            "Upgrade fastbatch"
        )
    if header["crc32"] != _checksum(header):
        raise ValueError("its header is corrupt: the checksum differs")
    return header
