"""How a kernel reports a bad index: in one word of pinned host memory, which later calls poll.

A device assert would end the CUDA context. An atomic is not promised to work over PCIe, and plain
stores from several programs are a race. A relaxed store at system scope is neither.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .triton_internals import HAS_ATOMIC_STORE, store_relaxed, takes_ptx

OUT_OF_RANGE = tl.constexpr(1)
EDITED = tl.constexpr(2)
OVERFLOW = tl.constexpr(3)
NO_FAULT = tl.constexpr(-(2**63) + 1)
_STORE = tl.constexpr(
    "{ .reg .pred bad; setp.ne.b32 bad, $3, 0; @bad st.relaxed.sys.global.b64 [$1], $2; }\n"
    "mov.b32 $0, 0;"
)
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def report(index: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Index and code share a word, so that the host never sees one without the other."""
    return tl.minimum(tl.maximum(index, -(2**60)), 2**60) * 4 + CODE


@triton.jit
def fault(index: tl.tensor, bad: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """What to flag if any index is `bad`, or else NO_FAULT."""
    return tl.max(tl.where(bad, report(index, CODE), NO_FAULT), 0)


@triton.jit
def flag(address: tl.tensor, word: tl.tensor, bad: tl.tensor) -> None:
    """Write any one `word` for which `bad` holds to `address`."""
    addresses = tl.cast(address, tl.int64) + tl.zeros_like(word)
    if HAS_ATOMIC_STORE:
        store_relaxed(addresses.to(tl.pointer_type(tl.int64)), word, bad)
    elif not _INTERPRETED and takes_ptx():
        operands = [addresses, word, bad.to(tl.int32)]
        tl.inline_asm_elementwise(_STORE, "=r,l,l,r", operands, tl.int32, False, 1)
    else:
        tl.store(addresses.to(tl.pointer_type(tl.int64)), word, bad, cache_modifier=".wt")


def error(word: int, size: int) -> IndexError:
    """On the host: what a flagged word means, for a table of `size` samples."""
    index, code = divmod(word, 4)
    if code == OVERFLOW.value:
        return IndexError(
            f"An earlier padded batch could not hold the {index:,} rows that its indices asked "
            "for, and is all padding. Pass fewer, or pad to a larger budget."
        )
    if code == EDITED.value:
        return IndexError(
            f"An earlier batch is wrong: one of its indices became {index} behind torch's back "
            "(through .data, DLPack or a collective), after the Sampler had planned it. Pass "
            "indices.clone() to collate after such an edit."
        )
    return IndexError(
        f"Index {index}{' or beyond' if abs(index) == 2**60 else ''} is out of range for {size} "
        "samples. It was in an earlier batch, whose row holds zeros instead."
    )
