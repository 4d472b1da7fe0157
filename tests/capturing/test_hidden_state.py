"""State that a step reaches in roundabout ways, or that torch keeps for it."""

import sys
import types

import numpy as np
import pytest
import torch
from captures import compared, loss_of, mlp, row_loader, training

import fastbatch
from fastbatch.capturing import steps as steps_module

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.__version__ < "2.8", reason="needs torch 2.8"),
]


def scaled(made, factor):
    step = made.step
    made.step = lambda batch: step(batch) * factor()


def later(made, change):
    made.between = lambda done: done == 8 and change()


def two_updates(made):
    step = made.step
    made.step = lambda batch: step(batch) + step(batch)


def a_rate_for_a_while(made):
    step, group = made.step, made.optimizer.param_groups[0]

    def slowly(batch):
        rate, group["lr"] = group["lr"], 0.001
        loss = step(batch)
        group["lr"] = rate
        return loss

    made.step = slowly


def a_group_by_another_name(made):
    group = made.optimizer.param_groups[0]
    scaled(made, lambda: group["lr"])
    later(made, lambda: group.update(lr=0.5))


def an_import_of_settings(made):
    settings = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    settings.scale = 1

    def factor():
        import settings_of_a_test

        return settings_of_a_test.scale

    scaled(made, factor)
    later(made, lambda: setattr(settings, "scale", 3))


def an_import_of_numpy(made):
    def factor():
        import numpy

        return 1 + (numpy.random.rand() > 2)

    np.random.seed(0)
    made.effects = np.random.rand
    scaled(made, factor)


def a_tensors_attribute(made):
    weight = made.model[0].weight
    weight.scale = 1
    scaled(made, lambda: weight.scale)
    later(made, lambda: setattr(weight, "scale", 3))


def a_hook_of_all_modules(made):
    register, handles = torch.nn.modules.module.register_module_forward_hook, []
    later(made, lambda: handles.append(register(lambda module, inputs, output: output * 2)))
    made.effects = lambda: handles.pop().remove()


def another_key(made):
    flags = {"off": None}
    scaled(made, lambda: 1 + ("on" in flags))
    later(made, lambda: flags.update(on=flags.pop("off")))


def a_total_in_inference_mode(made):
    model = made.model
    with torch.inference_mode():
        total = torch.zeros((), device="cuda")
    made.step = torch.inference_mode()(lambda batch: total.add_(loss_of(model, batch)).clone())


def a_batch_reshaped_in_place(made):
    made.step = lambda batch: (batch[0].t_()[0], batch[1].unsqueeze_(1))


EAGER = a_rate_for_a_while, an_import_of_numpy
CAPTURED = (
    *(two_updates, a_group_by_another_name, an_import_of_settings, a_tensors_attribute),
    *(a_hook_of_all_modules, another_key, a_total_in_inference_mode, a_batch_reshaped_in_place),
)


@pytest.mark.parametrize("edit", EAGER + CAPTURED, ids=lambda edit: edit.__name__)
def test_the_pass_equals_the_plain_loop(edit):
    def program():
        edit(made := training(mlp(), lambda params: torch.optim.Adam(params, 0.05)))
        return made

    steps = compared(program, lambda: row_loader(batch_transform=list))
    assert steps.captured == (edit in CAPTURED)


@pytest.mark.parametrize("foreach", [None, False])
def test_nesterov_leaves_the_gradients_that_torch_does(foreach):
    def optimizer(params):
        return torch.optim.SGD(params, 0.1, 0.9, nesterov=True, foreach=foreach)

    assert compared(lambda: training(mlp(), optimizer), row_loader).captured


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.filterwarnings("ignore:fastbatch.capture")
def test_an_autocast_around_the_loop_keeps_no_old_weights(enabled):
    model, loader = mlp().cuda(), row_loader(batch_size=22, shuffle=False)
    step = torch.autocast("cuda", torch.bfloat16)(lambda batch: loss_of(model, batch).detach())
    steps = fastbatch.capture(step, loader)
    for _ in range(6):
        with torch.autocast("cuda", torch.bfloat16, enabled):
            torch.testing.assert_close(list(steps), list(map(step, loader)))
        model[0].weight.data.mul_(2)
    assert ("Move that into the step" in steps.reason) == enabled


def test_an_error_in_setting_up_costs_only_the_capture(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(steps_module, "Graph", fail)
    assert "out of memory" in compared(lambda: training(mlp()), row_loader).reason


def test_a_graph_outlives_others_of_its_stream():
    """On a real GPU, they must not take cuBLAS's workspace with them."""
    model, loader = mlp().cuda().requires_grad_(False), row_loader(shuffle=False)
    kept, other = (fastbatch.capture(lambda batch: model(batch[0]), loader) for _ in range(2))
    expected = [list(kept), list(other), list(kept)][0]
    assert kept.captured and other.captured
    del other
    torch.cuda.empty_cache()
    torch.testing.assert_close(list(kept), expected)
