"""A release of torch that moves one of its private names fails here, by name."""

import ast
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from steadystep.training.base import torch_private

pytestmark = pytest.mark.unit
MINUTE = timedelta(minutes=1)


@pytest.fixture
def default_group():
    store = dist.HashStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_no_other_file_of_the_library_uses_a_private_name():
    def private_names(node):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))

    def defined_names(node):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr

    own = Path(torch_private.__file__)
    trees = [ast.parse(path.read_text()) for path in set(own.parents[1].rglob("*.py")) - {own}]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {name for node in nodes for name in private_names(node) if name.startswith("_") and not name.endswith("__")}
    found = used - {name for node in nodes for name in defined_names(node)}
    assert found == {"_exit", "_current_frames", "_ex_iterable"}, "of os, sys and Hugging Face's datasets"


def test_the_base_classes_of_the_norm_layers():
    layers = [nn.BatchNorm1d(1), nn.BatchNorm3d(1), nn.InstanceNorm1d(1), nn.LayerNorm(1)]
    assert [isinstance(one, torch_private.BatchNorm) for one in layers] == [True, True, False, False]
    assert [isinstance(one, torch_private.NormWithStatistics) for one in layers] == [True, True, True, False]


def test_arithmetic_on_many_tensors_is_in_place():
    tensors = [torch.ones(2), torch.zeros(1)]
    torch_private.add_each(tensors, [torch.ones(2), torch.ones(1)])
    torch_private.multiply_each(tensors, 3)
    assert [tensor.tolist() for tensor in tensors] == [[6, 6], [3]]
    assert torch_private.norm_of_each(tensors)[1] == 3


def test_both_ways_of_compiling_are_seen_through():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    wrapped = torch.compile(plain, backend="eager")
    in_place.compile(backend="eager")
    assert [torch_private.is_compiled(one) for one in (plain, wrapped, in_place)] == [False, True, True]
    assert [torch_private.uncompiled(one) for one in (plain, wrapped, in_place)] == [plain, plain, in_place]


def test_a_marked_batch_compiles_once_for_two_sizes():
    graphs = []
    double = torch.compile(lambda batch: batch * 2, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for batch in (torch.ones(3), torch.ones(5)):
        torch_private.mark_batch_dynamic(batch)
        double(batch)
    assert len(graphs) == 1


def test_which_buffers_persist():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert [torch_private.is_persistent(module, name) for name in ("kept", "cache")] == [True, False]


def test_layer_versions_decide_how_a_state_dict_loads():
    layer = nn.BatchNorm1d(1)
    whole = layer.state_dict()
    part = type(whole)((name, value) for name, value in whole.items() if name != "num_batches_tracked")
    layer.load_state_dict(part)  # taken for the version that had no such counter
    torch_private.set_layer_versions(part, torch_private.layer_versions(whole))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        layer.load_state_dict(part)


def test_only_reentrant_checkpointing_has_an_inner_backward():
    outputs = [checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=kind) for kind in (True, False)]
    assert [torch_private.has_inner_backward(output * 2) for output in outputs] == [True, False]


def test_a_modules_members_are_its_own_dicts():
    module = nn.BatchNorm1d(1)
    parameters, buffers, children = torch_private.own_members(module)
    module.inner = nn.Identity()
    assert (list(parameters), next(iter(buffers)), list(children)) == (["weight", "bias"], "running_mean", ["inner"])


def test_changes_in_place_are_counted():
    tensor = torch.ones(1)
    before = torch_private.times_changed(tensor)
    assert torch_private.times_changed(tensor.add_(1)) > before


def test_gloo_takes_its_options_and_gathers_with_a_timeout():
    gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, torch_private.gloo_options("127.0.0.1", MINUTE))
    options, rows = torch_private.AllgatherOptions(), [torch.zeros(1)]
    options.timeout = MINUTE
    gloo.allgather([rows], [torch.ones(1)], options).wait()
    assert (gloo.options._timeout, rows[0].item()) == (MINUTE, 1)


def test_nccl_takes_its_options():
    if not dist.is_nccl_available():
        pytest.skip("this build of torch has no NCCL")
    assert torch_private.nccl_options(MINUTE)._timeout == MINUTE


def test_a_future_stands_in_for_a_collective():
    future = torch.futures.Future()
    future.set_result([torch.ones(1)])
    assert torch_private.work_from_future(future).get_future().wait()[0].item() == 1


@pytest.mark.usefixtures("default_group")
def test_the_default_group_has_a_store():
    torch_private.default_store().set("key", "value")
    assert torch_private.default_store().get("key") == b"value"


@pytest.mark.usefixtures("default_group")
def test_ddp_without_its_hooks_reduces_nothing():
    def note(buckets, bucket):
        buckets.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model, buckets = nn.Linear(1, 1), []
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(buckets, note)
    ddp(torch.ones(1)).backward()
    output = ddp(torch.ones(1))
    torch_private.dismantle(ddp)
    output.backward()
    assert buckets == [0]


def test_a_very_deep_graph_can_still_be_freed():
    loss = torch.ones((), requires_grad=True)
    for _ in range(100_000):
        loss = loss * 1.0

    assert torch_private.has_inner_backward(loss), "it is too large to tell"
    del loss  # which would end the process
