"""Compiles the kernels for one GPU, which need not be present, and prints their resources.

A process of its own, since Triton cannot compile once its interpreter is on.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile

import schemas
import scipy.sparse
import torch
import torch_geometric.transforms as T
from layouts import LAYOUTS
from torch_geometric.data import Data
from triton import knobs
from triton.backends.compiler import GPUTarget

import fastbatch
from examples.data import random_graphs, random_meshes
from fastbatch.kernels.adjust import Adjust, Change, Choice, Choices
from fastbatch.kernels.gpu import neighbors, operators
from fastbatch.kernels.gpu.groups import Extents, grouped
from fastbatch.kernels.resize import Mode, Resize
from fastbatch.kernels.table import Column, Table
from fastbatch.stages.transforms.boxes import boxes
from fastbatch.stages.transforms.fused import Fused


def augmented():
    moves = T.RandomRotate(9), T.RandomScale((1, 2)), T.RandomFlip(0), T.RandomJitter(1)
    for pick in T.SamplePoints(9, True, True), T.FixedPoints(9, False):
        transform = T.Compose([pick, *moves, T.RandomShear(1)])
        yield fastbatch.pack(random_meshes(2, 9), transform=transform)._engine.table
    columns = []
    for dtype in (torch.uint8, torch.float32):  # by hand, since torchvision may be missing
        data, fused = torch.zeros(2, 3, 32, 32, dtype=dtype), Fused((3, 32, 32), dtype)
        fused.pad([4] * 4, "constant", [0], ())
        fused.crop((32, 32), None, 0, ())
        fused.flip(1, (31, 2**30))
        fused.map(torch.Tensor.float, torch.ones(2, 3))
        fused.erase(boxes(1_024, (0.1, 0.3), (0.5, 2), 0, (31, 31)), None, 32, (47, 2**30))
        augment, convert = fused.finish(data.device, channels_last=dtype == torch.uint8)
        columns.append(Column("images", data, convert=convert, augment=augment))
    yield Table(tuple(columns), torch.empty(3, 0, dtype=torch.int64), data.device)


def variant(table, kept=0):
    return grouped(table.columns, Extents(table), table.planned, kept).variant


def variants():
    for name in ("sample", "plan", "permute"):
        yield importlib.import_module(f"fastbatch.kernels.gpu.{name}").VARIANT
    dense = tuple(torch.zeros(4, width, dtype=torch.uint8) for width in (3, 6, 12, 24, 64))
    custom = schemas.Custom(x=torch.ones(2, 4), others=3, clock=torch.ones(3, 2))
    custom.links, custom.pair_index = torch.ones(2, 2).long(), torch.ones(2, 3).long()
    custom.face = torch.ones(3, 2, dtype=torch.int16)
    images = fastbatch.Convert(dense[-1][:1], torch.bfloat16, 128, 64)
    tokens = fastbatch.Convert(fastbatch.Ragged([dense[0][0].to(torch.uint16)]), torch.int64)
    text = fastbatch.Ragged([[1]], pad_value=-100, padding_side="left", pad_to_multiple_of=8)
    sparse = scipy.sparse.csr_array([[1.0]])
    for data in (dense, random_graphs(2, features=37), [custom], (images, tokens), (text, sparse)):
        yield variant(fastbatch.pack(data)._engine.table)
    layouts = {"dense": LAYOUTS["dense"](), "csr": LAYOUTS["csr"]()}
    for graph in layouts["dense"]["dataset"]:
        graph.pos = graph.x[:, :3]
    dense = fastbatch.Loader(**layouts["dense"], transform=T.RandomRotate(9)).store
    table = fastbatch.pack((dense, layouts["csr"]["dataset"]))._engine.table
    yield variant(table)
    halves = torch.randn(4, 8).half()
    narrow = torch.eye(4), torch.eye(4).long(), halves.float(), halves.bfloat16().double()
    table = fastbatch.pack((*narrow, [Data(x=torch.eye(7))] * 4), copy=True)._engine.table
    yield variant(table)
    for table in augmented():
        yield variant(table)
    loader = fastbatch.Loader(random_graphs(2, features=37), pad=True)
    table = loader.store._engine.then(*loader._feed.stages).table
    yield variant(table, table.plan_shape[0])
    yield from (neighbors.COUNT, neighbors.EXPAND, neighbors.WRITE)
    for dtype, mode in (torch.uint8, Mode.BILINEAR), (torch.float32, Mode.BICUBIC):
        every = Choices([[Choice(change) for change in Change]])
        yield operators.adjust_variant(Adjust.of((3, 32, 32), [every], torch.clone), dtype)
        pixels = halves if dtype == torch.uint8 else None  # only that there are some counts
        step = Resize(3, (32, 32), (224, 224), mode, True, 0, (), halves, pixels)
        yield operators.resize_variant(step, dtype)


def usage(kernel):
    """Its registers, if there is a limit to those, and each count of spilled bytes."""
    if "amdgcn" in kernel.asm:
        fields = r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)"
        return 0, [int(size) for size in re.findall(fields, kernel.asm["amdgcn"])]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spills = [int(size) for size in re.findall(r"\b(?:STACK|LOCAL):(\d+)", text)]
    return int(re.search(r"REG:(\d+)", text)[1]), spills


def resources(kernel):
    registers, spills = usage(kernel)
    return registers, sum(spills)


if __name__ == "__main__":
    arch = sys.argv[1]
    target = GPUTarget("hip", arch, 64) if "gfx" in arch else GPUTarget("cuda", int(arch[3:]), 32)
    print(json.dumps([usage(each.fitted(resources, target))[1] for each in variants()]))
