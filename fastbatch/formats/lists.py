"""Lists with a value for each sample, as bytes that are decoded on demand."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from . import values

_dumps = json.JSONEncoder(separators=(",", ":")).encode


def encode(items: Sequence[Any], name: str) -> tuple[str, Tensor, Tensor]:
    """Return the encoding's name, the bytes, and their offsets `[len(items) + 1]`."""
    if isinstance(items, Encoded):
        if items.check is not None:
            items.check()
        return items.encoding, items.data, items.offsets
    encoding = "utf-8" if set(map(type, items)) <= {str} else "json"
    parts = []
    try:
        for item in items:
            text = item if encoding == "utf-8" else _dumps(values.encode(item))
            parts.append(text.encode("utf-8", "surrogatepass"))
    except TypeError as error:
        raise TypeError(
            f"{name} holds {error}, which a file with no pickle cannot. Convert it to tensors, "
            "numbers or strings; for graphs, exclude_keys can leave it out."
        ) from None
    joined = bytearray().join(parts)
    empty = torch.empty(0, dtype=torch.uint8, device=HOST)
    data = torch.frombuffer(joined, dtype=torch.uint8) if joined else empty
    return encoding, data, running_sum(list(map(len, parts)))


class Encoded(Sequence[Any]):
    """The list again. Its offsets have been checked. It pickles as a plain list."""

    def __init__(
        self,
        encoding: str,
        data: Tensor,
        offsets: Tensor,
        path: str,
        check: Callable[[], object] | None = None,
    ) -> None:
        """`check` raises if the data lie in a mapped file that has changed."""
        self.check = check
        self.encoding, self.data, self.offsets, self._path = encoding, data, offsets, path
        self._bytes = values.raw(data.data_ptr(), data.nbytes)
        self._ends = values.raw(offsets.data_ptr(), offsets.nbytes).cast("q")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, i: int) -> object:  # type: ignore[override]
        data = self._bytes[self._ends[i] : self._ends[i + 1]]
        if self.check is not None:
            self.check()
            data = memoryview(bytes(data))
            self.check()
        try:
            text = str(data, "utf-8", "surrogatepass")
            return text if self.encoding == "utf-8" else values.decode(json.loads(text))
        except Exception as error:
            raise ValueError(
                f"Cannot decode a value of sample {i} in {self._path}: {error}"
            ) from None

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)
