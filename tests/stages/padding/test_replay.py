"""What `torch.compile` and CUDA graphs need: operators, and counters that stay on the device."""

import collections

import pytest
import torch
from oracle import DEVICE, assert_same, pyg_batch
from torch._dynamo.testing import CompileCounter

import fastbatch
from examples.data import random_graphs, random_hetero_graphs
from examples.models import GIN
from fastbatch.kernels.torch_internals import COMPILES_SIDE_EFFECTS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("n", [288, 1_000, 2**62])
def test_counters_on_the_device_give_the_same_order(target, n):
    def counter(value):
        return torch.tensor(value, device=target["device"])

    seed, count = 2**64 - 3, 270
    for epoch, start in [(0, 0), (7, n - count), (2**63 - 1, 17)]:
        expected = fastbatch.permutation(n, seed=seed, epoch=epoch, start=start, count=count)
        for e, s in [
            (counter(epoch), counter(start)),
            (epoch, counter(start)),
            (counter(epoch), start),
        ]:
            ours = fastbatch.permutation(n, seed=seed, epoch=e, start=s, count=count, **target)
            assert torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize("start", [250, 256 * 3 + 250, -6])
def test_positions_wrap_round_where_nothing_can_check_them(target, start):
    start = torch.tensor(start, dtype=torch.int32, device=target["device"])
    ours = fastbatch.permutation(256, seed=1, start=start, count=10, **target)
    assert torch.equal(ours.cpu(), fastbatch.permutation(256, seed=1).roll(6)[:10])
    with pytest.raises(TypeError, match="epoch must be an integer"):
        fastbatch.permutation(256, seed=1, epoch=start.float(), **target)


def test_the_operators_pass_torchs_checks():
    store, indices = fastbatch.pack((torch.randn(5, 3), torch.arange(5))), torch.tensor([[4], [0]])
    torch.library.opcheck(torch.ops.fastbatch.collate, (indices, store._name))
    if COMPILES_SIDE_EFFECTS:
        arguments = indices, store._name, store.collate(indices)
        torch.library.opcheck(torch.ops.fastbatch.collate_into, arguments)
    arguments = torch.tensor(1), torch.tensor(2), 9, [0, 1], 3, torch.device("cpu"), None
    torch.library.opcheck(torch.ops.fastbatch.permutation, arguments)


def test_dense_collation_compiles_whole(pack):
    x = torch.randint(256, (9, 4), dtype=torch.uint8)
    store = fastbatch.use(pack({"x": fastbatch.Convert(x, torch.float32), "y": (torch.arange(9),)}))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(indices):
        batch = fastbatch.collate(indices)
        return batch["x"].sum(1) + batch["y"][0]

    for rows in ([1, 2], [8, 0, 3], [4, 4, 4, 4]):
        assert (
            step(torch.tensor(rows, device=store.device)).tolist()
            == (x.sum(1) + torch.arange(9))[rows].tolist()
        )


X, Y = torch.randn(5, 2), torch.arange(5)
Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "data",
    [X, (X, Y), {"x": X, "y": Y}, Pair(X, Y), list(zip(X, Y, strict=True)), ({"x": X, "y": Y}, Y)],
)
def test_every_container_compiles_whole(data):
    store, indices = fastbatch.pack(data), torch.tensor([3, 1])
    assert_same(
        torch.compile(store.collate, fullgraph=True, backend="eager")(indices),
        store.collate(indices),
    )


def test_a_compiled_permutation_takes_any_seed():
    start = torch.tensor(1)
    compiled = torch.compile(
        lambda seed: fastbatch.permutation(10, seed=seed, start=start, count=3),
        fullgraph=True,
        backend="eager",
    )
    for seed in (0, 5, 2**40 + 1):
        assert torch.equal(compiled(seed), fastbatch.permutation(10, seed=seed)[1:4])


@pytest.mark.parametrize("make", [random_graphs, random_hetero_graphs])
def test_a_padded_refill_compiles_whole_and_once(pack, make):
    graphs = make(4)
    store, counter = pack(graphs), CompileCounter()
    out = next(iter(fastbatch.Loader(graphs, 2, pad=True, device=store.device)))
    store.collate([0], out=out)
    step = torch.compile(
        lambda indices: store.collate(indices, out=out).graph_mask.sum(),
        fullgraph=COMPILES_SIDE_EFFECTS,
        backend=counter,
    )
    for rows in ([3, 1], [0, 2]):
        assert step(torch.tensor(rows, device=store.device)) == 2
        assert_same(fastbatch.unpad(out), pyg_batch(graphs, rows))
    assert counter.frame_count == 1 or not COMPILES_SIDE_EFFECTS


@pytest.mark.slow
@pytest.mark.device
def test_shuffle_collate_and_model_compile_to_one_graph_under_inductor():
    graphs, model = random_graphs(20, nodes=4), GIN(16, 2).to(DEVICE).eval()
    loader = fastbatch.Loader(graphs, 5, pad=True, device=DEVICE)
    out, start = next(iter(loader)), torch.zeros((), dtype=torch.int64, device=DEVICE)

    @torch.compile(fullgraph=COMPILES_SIDE_EFFECTS)
    def step():
        indices = fastbatch.permutation(20, seed=1, start=start, count=5, device=DEVICE)
        start.add_(5)
        return model(loader.store.collate(indices, out=out))

    with torch.no_grad():
        for rows in fastbatch.permutation(20, seed=1).split(5):
            torch.testing.assert_close(step()[:5], model(pyg_batch(graphs, rows).to(DEVICE)))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="cannot compile a model that takes a Batch")
def test_a_gin_compiles_once_in_three_epochs(real):
    store = fastbatch.pack(real("NCI1"))
    loader = fastbatch.Loader(store, shuffle=True, pad=True, **fastbatch.suggest_budget(store, 128))
    model = torch.compile(
        GIN(37, 2), fullgraph=True, dynamic=False, backend=(counter := CompileCounter())
    )
    assert sum(
        int(model(batch)[batch.graph_mask].shape[0]) for _ in range(3) for batch in loader
    ) == 3 * len(store)
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"max_nodes": 20}, {"pad": True}], ids=str)
@pytest.mark.parametrize("backend", [None, "torch"])
def test_compiled_code_may_take_batches_from_a_loader(backend, options):
    loader = fastbatch.Loader(random_graphs(9, nodes=3), 4, backend=backend, **options)
    expected, batches = [batch.x + 1 for batch in loader], iter(loader)
    torch.compiler.reset()
    step = torch.compile(lambda: next(batches).x + 1, backend="eager")
    assert_same([step() for _ in expected], expected)
    assert torch.compile(lambda: next(batches, None), backend="eager")() is None
    loop = torch.compile(lambda: [batch.x + 1 for batch in loader], backend="eager")
    assert_same(loop(), expected)
