"""The launchers of the C++ kernels that resize and adjust a batch of images."""

from __future__ import annotations

import torch
from torch import Tensor

from ..adjust import Adjust
from ..draws import Draws
from ..extension import native
from ..resize import Resize


def resize(step: Resize, batch: Tensor, draws: Draws) -> Tensor:
    dtype = batch.dtype if step.pixels is None else step.pixels.dtype
    out = batch.new_empty((len(batch), step.channels, *step.size), dtype=dtype)
    native.prefer_huge_pages(out.data_ptr(), out.nbytes)
    tables = [(0, 0) if t is None else (t.data_ptr(), len(t)) for t in (step.sizes, step.pixels)]
    given = batch.data_ptr(), len(batch), dtype == torch.uint8
    native.resize(
        *step[:7], *tables, given, out.data_ptr(), draws.fields(), torch.get_num_threads()
    )
    return out


def adjust(step: Adjust, batch: Tensor, draws: Draws) -> Tensor:
    tables = step.steps.data_ptr(), *step.steps.shape, step.choices.data_ptr()
    given = batch.data_ptr(), len(batch), batch.dtype == torch.uint8
    threads = torch.get_num_threads()
    native.adjust(step.shape, *tables, step.values.data_ptr(), given, draws.fields(), threads)
    return batch
