"""The simulated CUDA device. It can't be uninstalled, so the checks all run in one subprocess, which is this file."""

import copy
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import simulation
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

UNSUPPORTED = simulation.why_unsupported()
pytestmark = pytest.mark.skipif(bool(UNSUPPORTED), reason=str(UNSUPPORTED))
MIB = 2**20
CARD_MIB = 64
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def ones(*shape):
    return torch.ones(shape, device="cuda")


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8, device="cuda")


def capture(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        output = function()
    return graph, output


@check
def host_and_device_tensors_do_not_mix():
    device, host = ones(2), torch.ones(2)
    for fault in (
        lambda: device + host,
        lambda: torch.cat([device, host]),
        lambda: host[device.long()],
        lambda: torch.tensor(1.0).add_(device[0]),
        lambda: torch._foreach_add_([device], [host]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            fault()
    with pytest.raises((RuntimeError, TypeError)):
        device.numpy()
    assert (device * torch.tensor(3.0))[torch.tensor([1])].tolist() == [3]


@check
def an_operator_with_no_cuda_kernel_is_refused():
    with pytest.raises(NotImplementedError, match="CUDA"):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[ones(1, 1, 2, 8)] * 3)


@check
def collectives_take_only_device_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(ones(2))
    dist.barrier()
    with pytest.raises(RuntimeError, match="NCCL"):
        dist.all_reduce(torch.ones(2))


@check
def autocast_follows_the_rules_of_cuda():
    with torch.autocast("cuda", torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        assert product.dtype == torch.bfloat16
        assert product.exp().dtype == torch.float32  # The CPU's rules would leave it in bf16.
    with pytest.raises(RuntimeError, match="dtype"):
        product @ ones(2, 2)


@check
def a_module_moves_and_trains_as_on_the_host():
    host = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.RMSNorm(4))
    device = copy.deepcopy(host).to("cuda")
    inputs = torch.randn(3, 4)
    for model, place in ((host, "cpu"), (device, "cuda")):
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=True)
        model(inputs.to(place)).exp().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimiser.step()
    assert device[0].weight.is_cuda
    torch.testing.assert_close(device.cpu().state_dict(), host.state_dict())


@check
def in_place_changes_of_shape_and_storage_are_kept():
    tensor = ones(2, 3).t_().unsqueeze_(0)
    assert tensor.shape == (1, 3, 2)
    assert tensor.set_(torch.arange(4, device="cuda").float()).tolist() == [0, 1, 2, 3]


@check
def another_thread_can_use_device_tensors():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda tensor: (tensor * 2).tolist(), ones(1)).result() == [2]


@check
def attention_and_its_gradients_match_the_host():
    bias = torch.randn(2, 1, 5, 5)
    for key_heads, mask, options in (
        (4, bias, {}),
        (4, bias > 0, {"scale": 0.5}),
        (4, None, {"is_causal": True}),
        (2, bias, {"enable_gqa": True}),
    ):
        inputs = [torch.randn(2, heads, 5, 8) for heads in (4, key_heads, key_heads)]
        inputs += [] if mask is None else [mask]
        results = []
        for place in ("cpu", "cuda"):
            moved = [tensor.to(place, copy=True).requires_grad_(tensor.is_floating_point()) for tensor in inputs]
            output = F.scaled_dot_product_attention(*moved, **options)
            output.square().sum().backward()
            results.append([output.cpu(), *(tensor.grad.cpu() for tensor in moved if tensor.requires_grad)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@check
def a_replay_reads_new_inputs_and_runs_no_python():
    layer, states, cache = torch.nn.Linear(8, 8).cuda(), ones(1, 1, 1, 8), ones(1, 1, 4, 8)
    slot, calls = torch.zeros(1, dtype=torch.long, device="cuda"), []

    @torch.no_grad()
    def decode():
        calls.append(None)
        with torch.autocast("cuda", torch.bfloat16):
            cache.index_copy_(2, slot, F.rms_norm(layer(states), (8,)).float())
            return F.scaled_dot_product_attention(states, cache, cache, cache[..., :1].mT > -1)[0, 0]

    graph, output = capture(decode)
    states.normal_()
    slot.fill_(2)
    layer.weight.detach().mul_(2)
    graph.replay()
    assert len(calls) == 1
    assert (cache[0, 0] == 1).all(dim=1).tolist() == [True, True, False, True]
    assert torch.equal(output, decode())


@check
def capture_itself_computes_and_writes_nothing():
    counter = ones(1)
    graph, output = capture(lambda: counter.add_(1) * 2)
    assert output.isnan().all()
    assert counter.item() == 1
    graph.replay()
    graph.replay()
    assert output.item() == 6


@check
def the_host_can_not_read_or_upload_during_capture():
    device, host = ones(2), torch.ones(2)
    indices = device.long()
    for fault in (
        lambda: device[0].item(),
        lambda: device[device > 0],
        lambda: device.repeat_interleave(indices),
        lambda: device.__setitem__(indices, 0),
        lambda: device.copy_(host),
        lambda: device[[0, 1]],
        lambda: torch.tensor(1.0, device="cuda"),
        lambda: host.to("cuda", non_blocking=True),
        device.cpu,
        device.tolist,
        device.nonzero,
        torch.cuda.synchronize,
        torch.cuda.Stream().synchronize,
    ):
        graph = torch.cuda.CUDAGraph()
        with (
            pytest.raises(RuntimeError, match="previous error during capture"),
            torch.cuda.graph(graph),
            pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
        ):
            fault()
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            graph.replay()
    assert device.tolist() == [1, 1]


@check
def scalars_are_frozen_at_capture():
    device, settings = ones(1), {"number": 2, "tensor": torch.tensor(3.0)}
    graph, output = capture(lambda: device * settings["number"] * settings["tensor"])
    settings["number"] = 20
    settings["tensor"].fill_(30)
    graph.replay()
    assert output.item() == 6


@check
def a_rebound_weight_is_stale_and_a_freed_one_raises():
    weight = torch.nn.Parameter(ones(1), requires_grad=False)
    graph, output = capture(lambda: weight * 2)
    old = weight.data
    weight.data = 5 * ones(1)
    graph.replay()
    assert output.item() == 2
    del old
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@check
def a_replay_spoils_the_outputs_of_later_graphs_in_its_pool():
    device, pool = ones(1), torch.cuda.graph_pool_handle()
    first, first_output = capture(lambda: (device + 1) * 2, pool)
    second, second_output = capture(lambda: (device + 2) * 2, pool)
    first.replay()
    second.replay()
    assert (first_output.item(), second_output.item()) == (4, 6)
    first.replay()
    assert second_output.isnan().all()


@check
def a_pool_stays_reserved_while_its_graphs_live():
    before, pool = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle()
    graphs = [capture(lambda: mebibytes(8).zero_().numel(), pool) for _ in range(3)]
    assert torch.cuda.memory_reserved() == before + 8 * MIB
    assert torch.cuda.memory_allocated() < MIB
    graphs.clear()
    assert torch.cuda.memory_reserved() == before


@check
def memory_is_counted_once_a_storage():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = mebibytes(8)[:1]
    assert torch.cuda.memory_allocated() == before + 8 * MIB
    assert torch.cuda.mem_get_info() == (CARD_MIB * MIB - torch.cuda.memory_reserved(), CARD_MIB * MIB)
    del view
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() == before + 8 * MIB


@check
def memory_runs_out_at_the_size_of_the_card_or_at_its_fraction():
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(CARD_MIB + 1)
    torch.cuda.set_per_process_memory_fraction(0.5)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(CARD_MIB // 2 + 1)
    torch.cuda.set_per_process_memory_fraction(1.0)
    mebibytes(CARD_MIB // 2 + 1)


@check
def events_and_non_blocking_reads_are_ready_only_after_a_wait():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    host = torch.ones(2).pin_memory().to("cuda", non_blocking=True).to("cpu", non_blocking=True)
    end.record()
    assert host.isnan().all()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert host.tolist() == [1, 1]
    assert start.elapsed_time(end) > 0


@check
def the_device_has_a_random_stream_of_its_own():
    with torch.random.fork_rng(devices=[0]):
        forked = torch.rand(4, device="cuda")
    with torch.random.fork_rng(devices=[]):
        assert torch.equal(torch.rand(4, device="cuda"), forked)
    assert not torch.equal(torch.rand(4, device="cuda"), forked)


@check
def activation_checkpointing_repeats_dropout_and_saves_memory():
    def block(states):
        return F.dropout(states.sin().sin(), 0.5).sin()

    gradients, held = [], []
    for run in (block, lambda states: checkpoint(block, states, use_reentrant=False)):
        torch.manual_seed(0)
        states = ones(MIB // 4).requires_grad_()
        loss = run(states).sum()
        held.append(torch.cuda.memory_allocated())
        loss.backward()
        gradients.append(states.grad.cpu())
    assert torch.equal(*gradients)
    assert held[1] < held[0] - 2 * MIB


@check
def an_outer_product_needs_a_c_compiler_until_triton_is_switched_off():
    column, row = ones(2, 3, 1), ones(2, 1, 3)
    with mock.patch.dict(os.environ, {"PATH": ""}, clear=True):
        torch.bmm(row, column)
        with pytest.raises(RuntimeError, match="C compiler"):
            torch.bmm(column, row)
        with mock.patch.dict(os.environ, {"CC": "cc"}):
            torch.bmm(column, row)
        torch.backends.python_native.triton.enabled = False
        torch.bmm(column, row)


@check
def compiled_code_raises_when_it_is_called():
    for compiled in (torch.compile(torch.sin, dynamic=True), torch.compile(fullgraph=True)(torch.sin)):
        with pytest.raises(RuntimeError, match="simulated device"):
            compiled(ones(1))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    settings = {
        "SIMULATED_GIB": str(CARD_MIB / 1024),
        "SIMULATED_REPORT": str(folder / "report.json"),
        "TORCH_DISABLE_NATIVE_JIT": "0",
    }
    subprocess.run([sys.executable, __file__, folder / "failures.json"], env=os.environ | settings, check=True)
    return {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_device(outputs, name):
    if name in outputs["failures"]:
        pytest.fail(outputs["failures"][name], pytrace=False)


def test_the_report_counts_what_the_checks_did(outputs):
    report = outputs["report"]
    assert (report["graph_captures"], report["graph_replays"], report["triton_ops"]) == (9, 8, 2)
    assert CARD_MIB // 2 < report["peak_bytes"] / MIB < CARD_MIB


def run_checks(destination):
    simulation.install()
    failures = {}
    for name, function in CHECKS.items():
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    destination.write_text(json.dumps(failures))


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]))
