"""Steps that try to make a captured pass differ from `map(step, loader)`.

A step may be replayed or refused. Either way its outputs, weights and effects are the plain loop's.
"""

import collections
import contextlib
import copy
import functools
import io
import itertools
import logging
import operator
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captures import compared, graph_loader, loss_of, mlp, row_loader, small_graphs, training
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric import utils

import fastbatch

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.__version__ < "2.8", reason="needs torch 2.8"),
]

SCALE = 1.0
LATE = 8  # a step of the second epoch, by when the replays have begun


def cases(**table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def check(build, loader=row_loader, model=mlp):
    """Compare two epochs of the step that `build` makes from the usual program."""

    def program():
        p = training(model())
        p.train, p.log, p.late = p.step, [], lambda: None
        p.effects, p.between = lambda: p.log, lambda done: done == LATE and p.late()
        p.step = build(p) or p.train
        return p

    return compared(program, loader, epochs=2)


def evaluate(function, loader):
    return check(lambda p: function, loader)


def descend(p, loss):
    p.optimizer.zero_grad()
    loss.backward()
    p.optimizer.step()
    return loss.detach()


def then(p, effect):
    def step(batch):
        loss = p.train(batch)
        effect()
        return loss

    return step


def scaled(p, factor):
    return lambda batch: descend(p, loss_of(p.model, batch) * factor())


@cases(
    length=lambda x, y: x.sum(0) / len(x),
    size_returned=lambda x, y: (x.sum(), y.size(0)),
    size_in_branch=lambda x, y: x.sum() * (2 if x.shape[0] > 24 else 3),
    shape_compared=lambda x, y: x.sum() * (2 if x.shape == (24, 4) else 3),
    shape_numel=lambda x, y: x.sum() * (x.shape.numel() > 100),
    nbytes=lambda x, y: x.sum() * (x.nbytes > 400),
    stride=lambda x, y: x.sum() * (x.t().contiguous().stride(0) > 24),
    size_as_text=lambda x, y: x.sum() * ("24" in f"{x.shape}"),
    size_as_key=lambda x, y: x.sum() * {20: 2, 24: 3, 28: 4}.get(x.size(0), 1),
    chunks=lambda x, y: x.sum() * len(x.split(25)),
    rows_iterated=lambda x, y: sum(row.exp().sum() for row in x),
    last_row=lambda x, y: x[-1],
    first_rows=lambda x, y: x[:24].exp().sum(0),
    roll=lambda x, y: x.roll(1, 0),
    running_sum=lambda x, y: x.cumsum(0),
    median=lambda x, y: x.median(0).values,
    top=lambda x, y: (-x.abs()).topk(2, 0).values,
    attention=lambda x, y: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    softmax=lambda x, y: x.softmax(0),
    eye=lambda x, y: torch.eye(x.size(0), device="cuda").sum(),
    flat_argmax=lambda x, y: (-x.abs()).t().argmax(),
    infinities=lambda x, y: (x.abs().log().mean(), (1 / x).t() @ x),
    spread=lambda x, y: (x.std(0), x.var(), x.abs().min()),
    logsumexp=lambda x, y: x.logsumexp(0),
    norm=lambda x, y: (x + 1).norm(),
    all_positive=lambda x, y: (x.abs() > 0).all(),
    accuracy=lambda x, y: (x.argmax(1) == y).float().mean(),
    histogram=lambda x, y: x.new_zeros(4).index_add_(0, y, torch.ones_like(x[:, 0])),
    batchmean=lambda x, y: F.kl_div(x.log_softmax(1), x.softmax(1) ** 2, reduction="batchmean"),
    smoothing=lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1, ignore_index=1),
    class_weights=lambda x, y: F.cross_entropy(x, y, x[0].abs()),
    huber=lambda x, y: F.smooth_l1_loss(x, x.exp()),
    two_views=lambda x, y: torch.cat([x, x + 1]),
    regrouped=lambda x, y: x.reshape(4, -1).exp().sum(1),
    layouts=lambda x, y: {"flat": x.flatten(), "turned": x.T, "none": None, "n": 3},
    object_returned=lambda x, y: collections.deque([x.sum()]),
    shifted_in_place=lambda x, y: x.clone().add_(1).mean(),
    shifted_through_a_view=lambda x, y: (x[:, 0].add_(1), x.mean())[1],
)
def test_operators_on_padded_nodes(case):
    evaluate(lambda batch: case(batch.x, batch.x.argmin(1)), graph_loader)


@cases(
    length=lambda b: (b[0].sum(0) / len(b[0]), len(b[1])),
    contrastive=lambda b: F.cross_entropy(b[0] @ b[0].T, torch.arange(len(b[0]), device="cuda")),
    numpy_product=lambda b: b[0].sum() / float(np.prod(b[0].shape)),
    batch_returned=lambda b: b,
    host_noise=lambda b: b[0] + torch.randn(4).cuda(),
    constant=lambda b: b[0] * torch.tensor([1.0, 2.0, 3.0, 4.0], device="cuda"),
)
def test_a_short_last_batch(case):
    evaluate(case, row_loader)


@cases(
    counts=lambda b: (b.x.sum() / b.num_nodes, b.x.sum() / b.num_edges),
    weighted_by_graphs=lambda b: b.x.mean() * b.num_graphs,
    last_pointer=lambda b: b.x.sum() / b.ptr[-1],
    sizes=lambda b: (b.ptr.diff(), b.ptr.diff().float().mean(), b.ptr),
    largest_index=lambda b: (b.batch.max(), b.edge_index.max()),
    degrees=lambda b: utils.degree(b.edge_index[0], b.num_nodes),
    self_loops=lambda b: utils.add_self_loops(b.edge_index, num_nodes=b.num_nodes)[0],
    labels_as_indices=lambda b: b.x[b.y].sum(0),
    roots=lambda b: b.x[b.ptr[:-1]],
    last_nodes=lambda b: b.x[b.ptr[1:] - 1],
    shifted_edges=lambda b: b.x[b.edge_index[0] - 1].sum(0),
    node_softmax=lambda b: utils.softmax(b.x, b.batch),
    max_pool=lambda b: gnn.global_max_pool(-b.x.abs(), b.batch),
    pool_without_batch=lambda b: gnn.global_mean_pool(b.x + 1, None),
    dense=lambda b: utils.to_dense_batch(b.x, b.batch)[0],
    index_as_value=lambda b: b.x[b.edge_index[0]].sum() + b.edge_index.float().mean(),
    data_as_indices=lambda b: b.x[(b.x[:, 0] > 2.2).long() * -1].sum(0),
    rare_last_node=lambda b: b.x[torch.where(b.x[:, 0].max() > 2.2, -1, 0).view(1)],
    edges_as_targets=lambda b: utils.scatter(b.edge_attr + 1, b.edge_index[0].clamp(max=24), 0, 25),
    graph_means_spread=lambda b: (
        (b.x - gnn.global_mean_pool(b.x, b.batch)[b.batch]).square().mean()
    ),
    edge_noise=lambda b: torch.rand_like(b.x) + torch.rand(4, device="cuda"),
)
def test_padded_graphs(case):
    evaluate(case, graph_loader)


def counter(p):
    count = itertools.count()
    p.effects = lambda: next(count)
    return then(p, lambda: next(count))


def numpy_counter(p):
    count = np.zeros(1)
    p.effects = count.tolist
    return then(p, lambda: np.add(count, 1, out=count))


def host_counter(p):
    count = torch.zeros(())
    p.effects = count.item
    return then(p, lambda: count.add_(1))


def printing(p):
    file = io.StringIO()
    p.effects = file.getvalue
    return then(p, lambda: print("step", file=file))


def logger(p):
    file, log = io.StringIO(), logging.Logger("training")
    log.addHandler(logging.StreamHandler(file))
    p.effects = file.getvalue
    return then(p, lambda: log.info("step"))


def flag_cleared_between(p):
    state = {"ran": False}
    p.between = lambda done: (p.log.append(state["ran"]), state.update(ran=False))
    return then(p, lambda: state.update(ran=True))


def queue_drained_between(p):
    queue = []
    p.between = lambda done: (p.log.append(len(queue)), queue.clear())
    return then(p, lambda: queue.append(1))


def flag_cleared_later(p):
    state = {"ran": True}
    p.late, p.effects = lambda: state.update(ran=False), lambda: state
    return then(p, lambda: state.update(ran=True))


def attribute_set_again(p):
    p.phase = "train"
    p.late, p.effects = lambda: setattr(p, "phase", "test"), lambda: p.phase

    def effect():
        p.phase = "train"

    return then(p, effect)


def list_extended_by_operator(p):
    def effect():
        log = p.log
        log += [1]

    return then(p, effect)


def iterator_in_a_loop(p):
    ticks = iter(range(100))
    p.effects = lambda: next(ticks)

    def effect():
        for _ in ticks:
            break

    return then(p, effect)


def called_through_partial(p):
    return then(p, functools.partial(p.log.append, 1))


def called_through_map(p):
    return then(p, lambda: list(map(p.log.append, [1])))


def seeded_inside(p):
    return then(p, lambda: torch.manual_seed(3))


def features_kept(p):
    kept = {}
    p.model[1].register_forward_hook(lambda module, args, out: kept.update(out=out.detach()))
    p.between = lambda done: p.log.append(len(kept["out"]))


def backward_hook_counts(p):
    p.model[0].weight.register_hook(lambda grad: p.log.append(1))


def own_generator(p):
    generator = random.Random(0)
    p.effects = generator.random
    return scaled(p, lambda: 2 if generator.random() < 0.1 else 1)


def numpy_generator(p):
    generator = np.random.default_rng(0)
    p.effects = generator.random
    return scaled(p, lambda: 2 if generator.random() < 0.1 else 1)


def cycled(p):
    factors = itertools.cycle([1] * LATE + [5])
    return scaled(p, factors.__next__)


def scheduler_inside(p):
    scheduler = lr_scheduler.StepLR(p.optimizer, LATE)
    p.effects = lambda: scheduler.last_epoch
    return then(p, scheduler.step)


def total_rebound(p):
    total = torch.zeros((), device="cuda")

    def step(batch):
        nonlocal total
        total = total + p.train(batch)
        return total

    return step


@cases(
    **{
        build.__name__: build
        for build in (
            *(counter, numpy_counter, host_counter, printing, logger, flag_cleared_between),
            *(queue_drained_between, features_kept, backward_hook_counts, own_generator),
            *(flag_cleared_later, attribute_set_again, list_extended_by_operator),
            *(iterator_in_a_loop, called_through_partial, called_through_map, seeded_inside),
            *(numpy_generator, cycled, scheduler_inside, total_rebound),
        )
    }
)
def test_python_effects(case):
    check(case)


def changed(holder, read, write):
    def build(p):
        held = holder()
        p.late = lambda: write(held)
        return scaled(p, lambda: read(held))

    return build


def later(change):
    return lambda p: setattr(p, "late", lambda: change(p))


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 1.0


def set_scale(held):
    held.scale = 3.0


def with_class_attribute():
    return type("Config", (), {"scale": 1.0})()


def a_global(p):
    globals().update(SCALE=1.0)
    p.late = lambda: globals().update(SCALE=3.0)
    return scaled(p, lambda: SCALE)


def swap_data(p):
    p.model[0].weight.data = p.model[0].weight.data * 0.5


@cases(
    a_global=a_global,
    nested=changed(
        lambda: {"a": [{"b": 1}]}, lambda h: h["a"][0]["b"], lambda h: h["a"][0].update(b=3)
    ),
    new_key=changed(dict, lambda h: h.get("scale", 1), lambda h: h.update(scale=3)),
    member=changed(set, lambda h: 3 if "on" in h else 1, lambda h: h.add("on")),
    slots=changed(Slotted, lambda h: h.scale, set_scale),
    of_a_class=changed(with_class_attribute, lambda h: h.scale, lambda h: set_scale(type(h))),
    shadowed=changed(with_class_attribute, lambda h: h.scale, set_scale),
    default=changed(types.SimpleNamespace, lambda h: getattr(h, "scale", 1), set_scale),
    array=changed(lambda: np.ones(2), lambda h: float(h[0]), lambda h: h.fill(3)),
    host_tensor=changed(lambda: torch.ones(()), lambda h: h, lambda h: h.fill_(3)),
    host_item=changed(lambda: torch.ones(()), lambda h: h.item(), lambda h: h.fill_(3)),
    computed_name=changed(Slotted, lambda h: getattr(h, "SCALE".lower()), set_scale),
    attrgetter=changed(Slotted, operator.attrgetter("scale"), set_scale),
    formatted=changed(Slotted, lambda h: float("{0.scale}".format(h)), set_scale),  # noqa: UP030, UP032
    as_dict=changed(
        lambda: types.SimpleNamespace(scale=1), lambda h: sum(vars(h).values()), set_scale
    ),
    of_a_module=changed(
        lambda: types.ModuleType("flags"), lambda h: getattr(h, "scale", 1), set_scale
    ),
    long_list=changed(lambda: [1] * 5000, lambda h: h[3000], lambda h: h.__setitem__(3000, 3)),
    truth=changed(list, lambda h: 3 if h else 1, lambda h: h.append(0)),
    event=changed(threading.Event, lambda h: 1 + h.is_set(), lambda h: h.set()),
    device_tensor=changed(
        lambda: [torch.ones((), device="cuda")], lambda h: h[0], lambda h: h.insert(0, h[0] * 3)
    ),
    forward=later(lambda p: setattr(p.model[1], "forward", torch.sin)),
    new_group=later(
        lambda p: setattr(p.optimizer, "param_groups", [p.optimizer.param_groups[0] | {"lr": 1.0}])
    ),
    deque=changed(lambda: collections.deque([1]), sum, lambda h: h.append(2)),
    module_hook=later(lambda p: p.model[0].register_forward_hook(lambda m, args, out: out * 2)),
    tensor_hook=later(lambda p: p.model[0].weight.register_hook(lambda grad: grad * 0)),
    step_hook=later(lambda p: p.optimizer.register_step_post_hook(lambda *_: p.log.append(1))),
    layer=later(lambda p: p.model.__setitem__(1, nn.ReLU())),
    swapped_data=later(swap_data),
    momentum=later(lambda p: p.optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1)),
    frozen=later(lambda p: p.model[0].requires_grad_(False)),
    reseeded=later(lambda p: torch.manual_seed(1)),
)
def test_state_that_changes_between_steps(case):
    check(case)


def two_optimizers(p):
    first, second = torch.optim.Adam(p.model[0].parameters(), 0.01), p.optimizer

    def step(batch):
        for optimizer in (first, second):
            p.model.zero_grad()
            loss = loss_of(p.model, batch)
            loss.backward()
            optimizer.step()
        return loss.detach()

    return step


def averaged(p):
    average = swa_utils.AveragedModel(p.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    return lambda batch: (
        p.train(batch),
        average.update_parameters(p.model),
        loss_of(average, batch).detach(),
    )


def moving_average(p):
    teacher = copy.deepcopy(p.model).requires_grad_(False)

    def step(batch):
        p.train(batch)
        for old, new in zip(teacher.parameters(), p.model.parameters(), strict=True):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)
        return teacher(batch[0])

    return step


def gradient_scaler(p):
    scaler = torch.amp.GradScaler(growth_interval=3)
    p.effects = scaler.get_scale

    def step(batch):
        p.optimizer.zero_grad()
        scaler.scale(loss_of(p.model, batch)).backward()
        scaler.step(p.optimizer)
        scaler.update()

    return step


def accumulated(p):
    p.between = lambda done: done % 3 or (p.optimizer.step(), p.optimizer.zero_grad())
    return lambda batch: loss_of(p.model, batch).backward()


def gradients_kept(p):
    kept = []
    p.between = lambda done: kept.append(p.model[0].weight.grad)
    p.effects = lambda: [round(grad.sum().item(), 3) for grad in kept]


def gradient_returned(p):
    return lambda batch: (p.train(batch), p.model[0].weight.grad)


def weight_returned(p):
    return lambda batch: (p.train(batch), p.model[0].weight.detach())


def total_returned(p):
    total = torch.zeros((), device="cuda")
    return lambda batch: total.add_(p.train(batch))


def gradients_cleared_between(p):
    p.between = lambda done: p.optimizer.zero_grad()
    return lambda batch: (loss_of(p.model, batch).backward(), p.optimizer.step())


def checkpointed(p):
    def step(batch):
        out = checkpoint(p.model, batch[0], use_reentrant=False)
        return descend(p, F.cross_entropy(out, batch[1]))

    return step


def own_cuda_generator(p):
    generator = torch.Generator("cuda").manual_seed(0)
    p.effects = lambda: generator.get_state().tolist()
    return scaled(p, lambda: torch.rand((), device="cuda", generator=generator))


def weights_rebound(p):
    def clip():
        p.model[0].weight.data = p.model[0].weight.data.clamp(-0.3, 0.3)

    return then(p, clip)


def buffer_rebound(p):
    p.model.register_buffer("center", torch.zeros((), device="cuda"))
    return then(p, lambda: setattr(p.model, "center", p.model.center + 1))


def mode_set_inside(p):
    p.model.insert(1, nn.Dropout())
    p.between = lambda done: (p.log.append(p.model.training), done >= LATE and p.model.eval())
    return lambda batch: (p.model.train(), p.train(batch))[1]


def reversed_gradient(p):
    class Reverse(torch.autograd.Function):
        scale = 1.0
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: -Reverse.scale * grad)

    p.late = lambda: set_scale(Reverse)
    return lambda batch: descend(p, Reverse.apply(loss_of(p.model, batch)))


def size_in_backward(p):
    class Normalize(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad / grad.shape[0])

    return lambda b: descend(p, F.cross_entropy(Normalize.apply(p.model(b[0])), b[1]))


def gradient_penalty(p):
    def step(batch):
        x = batch[0].requires_grad_()
        (grad,) = torch.autograd.grad(p.model(x).sum(), x, create_graph=True)
        return descend(p, (grad.norm(dim=1) - 1).square().mean())

    return step


def singular_padding(p):
    return lambda b: descend(p, (p.model(b[0]) / b[0].norm(dim=1, keepdim=True)).mean())


def error_swallowed(p):
    def step(batch):
        loss = p.train(batch)
        with contextlib.suppress(Exception):
            p.log.append(round(loss.item(), 3))

    return step


@cases(
    **{
        build.__name__: build
        for build in (
            *(two_optimizers, averaged, moving_average, gradient_scaler, accumulated),
            *(gradients_kept, gradient_returned, weight_returned, total_returned),
            *(gradients_cleared_between, checkpointed, own_cuda_generator),
            *(
                weights_rebound,
                buffer_rebound,
                mode_set_inside,
                reversed_gradient,
                size_in_backward,
            ),
            *(gradient_penalty, singular_padding, error_swallowed),
        )
    }
)
def test_ways_of_training(case):
    check(case)


def odd_graphs(change):
    def loader():
        graphs = small_graphs()
        for index, graph in enumerate(graphs):
            graph.edge_attr = None
            change(index, graph)
        return graph_loader(graphs, shuffle=False)

    return loader


def no_edges(index, graph):
    if 8 <= index < 12:
        graph.edge_index = graph.edge_index[:, :0]


def no_nodes(index, graph):
    if index in (5, 11):
        graph.x, graph.edge_index = graph.x[:0], graph.edge_index[:, :0]


@cases(no_edges=no_edges, no_nodes=no_nodes)
def test_empty_graphs(case):
    def pool(batch):
        x = utils.scatter(batch.x[batch.edge_index[0]], batch.edge_index[1], 0, batch.num_nodes)
        return gnn.global_mean_pool(x + 1, batch.batch)

    evaluate(pool, odd_graphs(case))


def test_strings():
    loader = odd_graphs(lambda index, graph: setattr(graph, "name", f"graph {index}"))
    check(lambda p: lambda b: b.x.sum() * ("graph 9" in b.name), loader)


def test_batch_norm_refuses_a_last_batch_of_one():
    program = training(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    with pytest.raises(ValueError, match="more than 1 value"):
        list(fastbatch.capture(program.step, row_loader(batch_size=3)))


def test_outputs_can_be_differentiated():
    model = mlp().cuda()
    for loss in fastbatch.capture(lambda batch: loss_of(model, batch), row_loader()):
        loss.backward()


@cases(no_grad=torch.no_grad, autocast=lambda: torch.autocast("cuda", torch.bfloat16))
def test_a_mode_around_a_later_pass(case):
    model = mlp().cuda().requires_grad_(False)

    def step(batch):
        return model(batch[0]) * (1 + torch.is_grad_enabled())

    loader = row_loader(shuffle=False)
    steps = fastbatch.capture(step, loader)
    list(steps)
    with case():
        torch.testing.assert_close(list(steps), list(map(step, loader)))


def test_an_error_of_the_step_comes_at_its_batch():
    limits = {"stop": False}

    def step(batch):
        if limits["stop"]:
            raise KeyError("stopped")
        return batch[0].sum()

    steps = fastbatch.capture(step, row_loader())
    list(steps)
    limits["stop"] = True
    with pytest.raises(KeyError, match="stopped"):
        next(iter(steps))
    limits["stop"] = False
    assert len(list(steps)) == len(steps)
