"""Compact storage: the narrowest form, and the same bits back, at the edges of each type."""

import pickle
import random

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, dense_batch, is_interpreted, pyg_batch
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.data import Data

import fastbatch
from examples.data import GRAPH_SETS, InMemory
from fastbatch.store.store import engine_of

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
i32, i64, inf = torch.int32, torch.int64, torch.inf


def nan(dtype, bits):
    return torch.tensor([bits], dtype={2: torch.int16, 4: i32, 8: i64}[dtype.itemsize]).view(dtype)


# A dtype, some of its values, and the type that must store them.
EDGES = [
    *(
        (wide, values, narrow)
        for narrow in (torch.uint8, torch.int8, torch.uint16, torch.int16, i32, torch.uint32)
        for values in [[torch.iinfo(narrow).min, torch.iinfo(narrow).max]]
        for wide in (i32, i64, f32, f64)
        if narrow.itemsize < wide.itemsize
    ),
    (i64, [256], torch.uint16),
    (i64, [-1, 128], torch.int16),
    (i64, [-129], torch.int16),
    (i64, [65_536], i32),
    (i64, [-1, 32_768], i32),
    (i64, [2**32], i64),
    (i64, [-1, 2**31], i64),
    (i64, [-(2**63), 2**63 - 1], i64),
    (i32, [-(2**31), 2**31 - 1], i32),
    (f16, [255], torch.uint8),
    (bf16, [-128], torch.int8),
    (f16, [-0.0], f16),
    (f32, [-0.0], bf16),
    (f32, [inf, -inf, 2.0**127, 2.0**-126], bf16),
    (f32, [65_504, 2.0**-14, -0.0, inf], f16),
    (f32, [65_505, 0.5], f32),
    (f32, [2.0**-130], f32),
    (f32, [2.0**-24, 1 + 2.0**-10], f32),
    (f32, [0.1], f32),
    (f32, nan(f32, 0x7FC00000), f32),
    (f32, nan(f32, -0x7F0000), f32),
    (f64, nan(f64, 0x7FF8000000000000), f64),
    (f64, nan(f64, 0x7FF0000000000001), f64),
    (f16, nan(f16, 0x7C01), f16),
    (f64, [0.5, -0.0], bf16),
    (f64, [torch.finfo(f32).max, torch.finfo(f32).tiny, -inf], f32),
    (f64, [2.0**128], f64),
    (f64, [2.0**-149], f64),
    (f64, [2.0**32 + 1], f64),
]


def stored(store):
    return [c.data.dtype for c in engine_of(store).source.table.columns if c.has_data]


def among_small_numbers(dtype, values, shape):
    data, values = torch.randint(2, 9, shape).to(dtype), torch.as_tensor(values, dtype=dtype)
    data.view(-1)[torch.randperm(data.numel())[: len(values)]] = values
    return data


@pytest.mark.parametrize(("dtype", "values", "narrow"), EDGES)
def test_the_narrowest_form_is_found_wherever_its_edge_lies(dtype, values, narrow):
    for size in (4, 1_025, 5_000):
        data = among_small_numbers(dtype, values, (size,))
        store = fastbatch.pack(data, copy=True)
        assert stored(store) == [narrow]
        assert_same(store.collate(range(size)), data)


@pytest.mark.parametrize("part", range(4))
def test_every_edge_comes_back_in_every_kind_of_column(target, pack, part):
    rng = random.Random(part)
    cases = EDGES[part::4][:: 4 if is_interpreted(target) else 1]
    shapes = [(15, rng.choice([1, 3, 4, 16, 37])) for _ in cases]
    tensors = [
        among_small_numbers(*case[:2], shape) for case, shape in zip(cases, shapes, strict=True)
    ]
    rows, order = [tensor.split([4, 0, 10, 1]) for tensor in tensors], [3, 2, 1, 0, 2]
    assert_same(
        pack(tuple(tensors), copy=True).collate(range(14, -1, -1)), [t.flip(0) for t in tensors]
    )
    joined = pack(tuple(fastbatch.Ragged(each, flat=True) for each in rows)).collate(order)
    assert_same([each.values for each in joined], [torch.cat([r[i] for i in order]) for r in rows])
    padded = pack(tuple(fastbatch.Ragged(each, pad_value=-1) for each in rows)).collate(order)
    wanted = [pad_sequence([each[i] for i in order], True, -1) for each in rows]
    assert_same([each.padded for each in padded], wanted)


@pytest.mark.parametrize("dtype", [i32, i64])
@pytest.mark.parametrize("nodes", [256, 257, 65_536, 65_537])
def test_edges_are_shifted_past_their_narrow_type(pack, dtype, nodes):
    edges = torch.randint(nodes, (2, 70), dtype=dtype)
    edges[:, -1] = nodes - 1
    graphs = [
        Data(num_nodes=nodes, edge_index=edges[:, -n:], root_index=-edges[0, :n] % -9)
        for n in (70, 1, 33)
    ]
    store = pack(graphs, exclude_keys=["num_nodes"])
    assert stored(store)[0].itemsize == {256: 1, 65_537: 4}.get(nodes, 2)
    if nodes < 999 or store.backend != "triton":  # simulators would take long over `batch`
        assert_same(
            store.collate([2, 0, 1, 0]), pyg_batch(graphs, [2, 0, 1, 0], exclude_keys=["num_nodes"])
        )


@pytest.mark.parametrize("width", [2, 7, 8, 12, 255, 256, 300])
def test_one_hot_rows_take_one_number(pack, width):
    rows = one_hot(torch.tensor([0, width - 1, 1, 0, width // 2, 1]), width)
    rows[3] = 0
    columns = tuple(rows.to(dtype) for dtype in (f32, i64, bf16, f64))
    store = pack(columns, copy=True)
    assert store.nbytes == 4 * 6 * (1 + (width > 255))
    assert_same(store.collate([5, 3, 1, 0]), [column[[5, 3, 1, 0]] for column in columns])
    graphs = [Data(x=x, edge_index=torch.zeros(2, 1).long()) for x in columns[0].split([2, 3, 1])]
    assert_same(pack(graphs).collate([1, 2, 0]), pyg_batch(graphs, [1, 2, 0]))
    assert_same(pack(graphs, dense=True).collate([2, 1]).to_dict(), dense_batch(graphs, [2, 1]))


@pytest.mark.parametrize("width", [3, 8, 37])
@pytest.mark.parametrize("value", [1.0, 2.0, 0.5, -0.0, -1.0])
def test_a_row_that_is_not_quite_one_hot_is_kept(width, value):
    rows = one_hot(torch.zeros(9_000).long(), width).float()
    rows[8_765, -1] = value
    assert_same(fastbatch.pack(rows, copy=True).collate(range(9_000)), rows)


def test_large_columns_are_read_in_pieces_and_only_our_own_are_given_up():
    graphs = [Data(x=torch.randint(200, (40_000, 8)), w=torch.ones(40_000, 8)) for _ in range(4)]
    graphs[-1].x[-1, -1], graphs[-1].w[-1, -1] = -(2**20), 0.1
    dataset, rows = InMemory(graphs), torch.cat([graph.x for graph in graphs])
    wanted, before = pyg_batch(graphs, [3, 0, 1, 2]), rows.clone()
    for data in (graphs, dataset, dataset[[0, 1, 2, 3]], dataset):
        store = fastbatch.pack(data)
        assert stored(store) == [i32, f32]
        assert_same(store.collate([3, 0, 1, 2]), wanted)
    order = torch.randperm(len(rows))
    for data, same in [
        (rows, rows),
        (rows.T.contiguous().T, rows),
        (torch.utils.data.Subset(rows, order), rows[order]),
    ]:
        assert_same(fastbatch.pack(data, copy=True).collate(range(len(rows))), same)
    assert_same(rows, before)


def test_what_is_shared_stays_shared_and_compact_false_keeps_the_types():
    rows, tokens = torch.ones(50, 4), torch.arange(1_000)
    assert (
        stored(fastbatch.pack(rows))
        == stored(fastbatch.pack(rows, copy=True, compact=False))
        == [f32]
    )
    assert fastbatch.pack((rows, rows), copy=True).nbytes == 200
    assert fastbatch.pack(tokens.unfold(0, 64, 1), copy=True).nbytes == tokens.nbytes
    dataset = InMemory([Data(x=torch.rand(2, 3))] * 2)
    store, wanted = fastbatch.pack(dataset), pyg_batch(dataset, [0]).clone()
    dataset.x.zero_()
    assert_same(store.collate([0]), wanted)


def test_repr_has_the_stored_and_the_delivered_bytes():
    assert repr(
        fastbatch.pack({"x": torch.eye(4), "y": torch.arange(4)}, copy=True)
    ).splitlines() == [
        "Store(4 samples, 8 bytes stored, 96 delivered, cpu, 'cpu')",
        "  data['x']: float32[4, 4] as one-hot uint8, 4 bytes stored, 64 delivered",
        "  data['y']: int64[4] as uint8, 4 bytes stored, 32 delivered",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPH_SETS)
def test_real_datasets_shrink(real, name):
    dataset = real(name)
    assert 4 * fastbatch.pack(dataset).nbytes < fastbatch.pack(dataset, compact=False).nbytes


@pytest.mark.parametrize("pad", [False, True])
def test_shards_that_are_stored_differently_are_joined(target, tmp_path, pad):
    def graph(x, last):
        return Data(
            x=x, edge_index=torch.tensor([[0], [last]], dtype=i32), num_nodes=len(x), y=last * 200
        )

    xs = torch.eye(3), torch.ones(3, 3), torch.randn(3, 3), -torch.eye(3)
    graphs = [graph(x, last) for x in xs for last in (0, 1 + bool(x.min()))]
    paths = [tmp_path / str(i) for i in range(4)]
    for i, path in enumerate(paths):
        pickle.loads(pickle.dumps(fastbatch.pack(graphs[2 * i : 2 * i + 2], compact=i != 1))).save(
            path
        )
    assert len({tuple(stored(fastbatch.load(path))) for path in paths}) == 4
    loader = fastbatch.ShardLoader(paths, 3, pad={"x": "nodes"} if pad else False, **target)
    for batch, indices in zip(loader, torch.arange(8).split(3), strict=True):
        assert_same(fastbatch.unpad(batch) if pad else batch, pyg_batch(graphs, indices))


def test_a_compact_store_takes_transforms_and_fillers(target):
    corners = torch.cat([torch.zeros(1, 3), torch.eye(3)])
    meshes = [Data(pos=corners, face=torch.tensor([[0, 0], [1, 2], [2, 3]]), y=i) for i in range(3)]
    clouds = [
        Data(
            x=torch.eye(4),
            pos=corners,
            edge_index=torch.tensor([[0], [1]]),
            edge_attr=torch.tensor([3.0]),
        )
    ] * 3
    for data, options in [
        (meshes, {"transform": T.Compose([T.SamplePoints(5), T.RandomRotate(9)])}),
        (clouds, {"transform": T.Compose([T.RandomJitter(1), T.FixedPoints(3)])}),
        (clouds, {"pad": True}),
    ]:
        each = (
            fastbatch.Loader(data, 2, seed=0, compact=compact, **options, **target)
            for compact in (True, False)
        )
        assert_same(*([batch.to_dict() for batch in loader] for loader in each))


@pytest.mark.parametrize("rows", [torch.eye(6), torch.arange(24.0).view(6, 4)])
def test_a_part_of_a_compact_store_is_converted(pack, rows):
    part = torch.utils.data.Subset(fastbatch.pack(rows, copy=True), [4, 1])
    assert_same(pack(fastbatch.Convert(part, f64, 1, 2)).collate([1]), (rows[1:2].double() - 1) / 2)
    assert_same(pack(fastbatch.Convert(part, f16)).collate([0]), rows[4:5].half())


def test_long_lists_of_tokens_come_back():
    rows = [list(range(i, i + 60_000)) for i in range(20)]
    assert fastbatch.pack(fastbatch.Ragged(rows)).collate(range(20)).padded.tolist() == rows
