"""What `SamplePoints` needs of each face, worked out once and on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.augment import AREA_BITS
from .known import UnsupportedError

_FACES = 2**20  # at a time, besides those that complete a mesh


class Meshes(NamedTuple):
    pos: Tensor  # [nodes, 3]
    face: Tensor  # [3, faces], which count from their own mesh's first node
    nodes: Tensor  # the offsets of both
    faces: Tensor

    def choices(self) -> Tensor:
        """Those of `Points` in kernels/augment.py."""
        if len(self.pos) >= 2**31:
            raise UnsupportedError("the meshes have over 2**31 nodes")
        choices = self.faces.new_empty((self.face.shape[1], 4), dtype=torch.int32)
        for meshes, mesh, corners, cross in self._parts():
            offsets, areas = self.faces[meshes.start : meshes.stop + 1], cross.norm(dim=1)
            totals = areas.new_zeros(len(meshes)).index_add_(0, mesh, areas)
            if (flat := ~(totals.isfinite() & (totals > 0))).any():
                raise ValueError(
                    f"mesh {meshes[int(flat.nonzero()[0])]} has no finite area to sample"
                )
            # Whole numbers, whose sums do not depend on the meshes that come before.
            shares = (areas / totals[mesh] * 2**40).long()
            before = shares.cumsum(0) - shares
            before -= before[offsets[:-1] - offsets[0]][mesh]
            starts = (before + 2 ** (39 - AREA_BITS)) >> 40 - AREA_BITS
            choices[int(offsets[0]) : int(offsets[-1])] = torch.cat([starts[None], corners]).T
        return choices

    def normals(self) -> Tensor:
        each = (
            cross / cross.norm(dim=1, keepdim=True).clamp(min=1e-300) for *_, cross in self._parts()
        )
        return torch.cat([self.pos[:0], *(normals.to(self.pos.dtype) for normals in each)])

    def _parts(self) -> Iterator[tuple[range, Tensor, Tensor, Tensor]]:
        """Yield some meshes. For each of their faces: its mesh among them, the rows of its corners,
        and the cross product of two of its sides.
        """
        first, count = 0, len(self.faces) - 1
        while first < count:
            end = min(int(torch.searchsorted(self.faces, self.faces[first] + _FACES)), count)
            offsets, nodes = self.faces[first : end + 1], self.nodes[first : end + 1]
            mesh = torch.repeat_interleave(offsets.diff())
            corners = self.face[:, int(offsets[0]) : int(offsets[-1])].long()
            if (outside := ((corners < 0) | (corners >= nodes.diff()[mesh])).any(0)).any():
                raise ValueError(
                    f"a face of mesh {first + int(mesh[outside][0])} names a node that it lacks"
                )
            corners = corners + nodes[mesh]
            a, b, c = self.pos[corners].double()
            yield range(first, end), mesh, corners, torch.linalg.cross(b - a, c - a)
            first = end
