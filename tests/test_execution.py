"""torch.compile and activation checkpointing change the speed and the memory, and no result."""

import shutil
from dataclasses import replace

import pytest
import torch
from support import as_batch, loss_of, mixed_samples, resized, rollout_worker, scored, tiny
from torch._dynamo.utils import counters

from contour_rl.data.tally import Tally
from contour_rl.learner.config import GrpoConfig
from contour_rl.learner.grpo import Grpo
from contour_rl.policy.acceleration import accelerate
from contour_rl.policy.comparison import Mismatch, require_close
from contour_rl.policy.compiler import Compiler
from contour_rl.policy.execution import Execution
from contour_rl.policy.model import is_base
from contour_rl.policy.pixels import PixelNorm
from contour_rl.sft.config import SftConfig
from contour_rl.sft.objective import Supervised

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile on a CPU needs g++")


def trainable(*, compile=False, checkpointing=False, dtype=torch.float32):
    policy = tiny(dtype)
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(not is_base(name))
    accelerate(policy, cuda_graphs=False, compile=compile)
    policy.execution.activation_checkpointing = checkpointing
    return policy


def gradients(objective, batch):
    """By branch, and the bytes that the forward pass saved for them."""
    items, saved = objective.prepare(1, batch, Tally()), {}

    def count(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = loss_of(objective, items, Tally())
    branches = objective.branches()
    parts = iter(torch.autograd.grad(loss, [*branches["vlim"], *branches["head"]], materialize_grads=True))
    found = {branch: torch.cat([next(parts).flatten() for _ in weights]) for branch, weights in branches.items()}
    return found, sum(saved.values())


def stage_two(policy, samples):
    return gradients(Supervised(policy, SftConfig(dropout=0.3, region_grid=16), 2, 0), as_batch(samples))


def assert_close(found, expected, tolerance):
    for branch, gradient in expected.items():
        assert (found[branch] - gradient).norm() <= tolerance * gradient.norm() > 0, branch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checkpointing_gives_the_same_gradients_under_dropout_and_saves_far_less(dtype):
    expected, usual = stage_two(trainable(dtype=dtype), mixed_samples())
    found, saved = stage_two(trainable(checkpointing=True, dtype=dtype), mixed_samples())
    assert_close(found, expected, 1e-6 if dtype == torch.float32 else 1e-2)
    assert saved < 0.6 * usual


@needs_compiler
def test_compiled_code_gives_eager_gradients_and_new_shapes_compile_nothing(caplog):
    compiled, samples = trainable(compile=True, checkpointing=True), mixed_samples()
    before = counters["stats"]["unique_graphs"]

    def both_branches(policy, samples):
        batch = scored(rollout_worker(rollouts_per_group=4), samples)
        return gradients(Grpo(policy, GrpoConfig(), 0.7, 0.05, seed=0), batch)[0]

    assert_close(both_branches(compiled, samples), both_branches(trainable(), samples), 2e-3)
    graphs = counters["stats"]["unique_graphs"]
    assert 4 <= graphs - before <= 8
    for size, chosen in (((200, 120), samples[:4]), ((90, 170), samples[2:])):
        others = [replace(resized(one, *size), expression=f"{one.expression} there") for one in chosen]
        compiled.execution.activation_checkpointing = size[0] == 90
        assert_close(both_branches(compiled, others), both_branches(trainable(), others), 2e-3)
    assert counters["stats"]["unique_graphs"] == graphs
    assert compiled.execution.compiler.enabled, caplog.text


def wrong_forward(values):
    return values.sin() + (0.1 if torch.compiler.is_compiling() else 0)


def wrong_backward(values):
    return values.sin() + (values - values.detach() if torch.compiler.is_compiling() else 0)


@needs_compiler
@pytest.mark.parametrize("function", [wrong_forward, wrong_backward])
def test_compiled_code_that_differs_is_reported_and_never_used(function, caplog):
    compiler, values = Compiler(torch.device("cpu"), torch.float32), torch.linspace(0, 1, 9).requires_grad_()
    result = compiler.call(function, values)
    torch.testing.assert_close((result, *torch.autograd.grad(result.sum(), values)), (values.sin(), values.cos()))
    assert f"without torch.compile, which failed on {function.__name__}: its results differ" in caplog.text
    assert not compiler.enabled


def right(values):
    return values.sin().exp().cos()


@needs_compiler
def test_a_failure_halfway_through_a_checkpointed_block_still_gives_its_gradient():
    execution = Execution(Compiler(torch.device("cpu"), torch.float32), activation_checkpointing=True)
    values = torch.linspace(0, 1, 9).requires_grad_()
    result = execution.checkpointed(lambda x: execution.compiled(wrong_forward, execution.compiled(right, x)), values)
    assert not execution.compiler.enabled
    found, expected = (torch.autograd.grad(one.sum(), values) for one in (result, right(values).sin()))
    torch.testing.assert_close(found, expected)
    graphs = counters["stats"]["unique_graphs"]
    execution.compiled(right, values.double().view(3, 3))
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_small_gradient_that_is_wrong_does_not_hide_behind_a_large_one():
    large, small, noise = torch.ones(100), torch.full((100,), 0.02), torch.full((100,), 1e-5)
    require_close([large, small, -noise], [large, small, noise], torch.bfloat16)
    with pytest.raises(Mismatch, match="100"):
        require_close([large, 0 * small], [large, small], torch.bfloat16)


def test_the_pixel_norms_gradients_survive_bf16_over_a_whole_canvas():
    generator, gradients = torch.Generator().manual_seed(0), []
    maps, upstream = torch.randn(2, 4, 16, 128, 128, generator=generator)
    for dtype in (torch.float32, torch.bfloat16):
        norm = PixelNorm(16)
        output = norm(maps.to(dtype))
        gradients.append(torch.autograd.grad(output, [norm.weight, norm.bias], (maps + upstream + 1).to(dtype)))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0)


def test_an_error_of_the_callers_is_not_blamed_on_the_compiler(caplog):
    compiler = Compiler(torch.device("cpu"), torch.float32)
    with pytest.raises(RuntimeError, match="must match"):
        compiler.call(lambda first, second: first + second, torch.ones(2), torch.ones(3))
    assert compiler.enabled
    assert not caplog.text
