"""The AttnRes module in a user's own model, against the paper's equations in float64."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from attnres_train import AttnRes, parameter_groups
from ranks import run_ranks
from reference import rms_norm
from small import assert_close, noise
from turns import slow

HIDDEN = 24
NORMS = {
    "rms": lambda: nn.RMSNorm(HIDDEN, 1e-2),
    "default": lambda: nn.RMSNorm(HIDDEN),
    "layer": lambda: nn.LayerNorm(HIDDEN),
}


class Layer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norms = nn.ModuleList(NORMS[norm]() for _ in range(2))
        self.sublayers = nn.ModuleList(nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh()) for _ in range(2))

    def forward(self, stream, call=lambda function, x: function(x)):
        for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
            stream.write(call(sublayer, stream.read(norm)))
        return stream


class Model(nn.Module):
    def __init__(self, block_size=3, norm="rms", run=lambda layer, stream: layer(stream), **options):
        super().__init__()
        self.embedding = nn.Linear(5, HIDDEN)
        self.depth = AttnRes(HIDDEN, 8, block_size, 1e-3, **options)
        self.layers = nn.ModuleList(Layer(norm) for _ in range(4))
        self.norm = NORMS[norm]()
        self.block_size, self.run, self.like_sum = block_size, run, options.get("like_sum")
        for name, parameter in self.named_parameters():
            parameter.data = 0.3 * noise(name, parameter.shape) + ("norm" in name or "gain" in name)

    def forward(self, inputs):
        stream = self.depth.start(self.embedding(inputs))
        for layer in self.layers:
            stream = self.run(layer, stream)
        return stream.read(self.norm).clone()

    def by_the_equations(self, inputs):
        embedding, outputs, size = self.embedding(inputs), [], self.block_size
        pairs = [pair for layer in self.layers for pair in zip(layer.norms, layer.sublayers, strict=True)]
        for (norm, sublayer), query, gain in zip(
            [*pairs, (self.norm, nn.Identity())], *self.depth.parameters(), strict=True
        ):
            sources = torch.stack([embedding, *(sum(outputs[i : i + size]) for i in range(0, len(outputs), size))])
            weights = (rms_norm(sources, gain, 1e-3) @ query).softmax(0) * (len(sources) if self.like_sum else 1)
            outputs.append(sublayer(norm((weights[..., None] * sources).sum(0))))
        return outputs[-1]


def results(model, function, shape=(2, 3), dtype=torch.float32):
    output = function(noise("inputs", (*shape, 5)).to(dtype))
    (output * noise("direction", output.shape)).sum().backward()
    return {"output": output.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


def expected(model, shape=(2, 3)):
    exact = copy.deepcopy(model).double()
    return results(exact, exact.by_the_equations, shape, torch.float64)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3), {}),
        ((), {"block_size": 1, "norm": "default"}),
        ((2, 1, 3), {"block_size": 4, "norm": "layer"}),
        ((3,), {"block_size": 20, "like_sum": True}),
        ((2,), {"kernels": "triton", "like_sum": True}),
        ((2,), {"kernels": "triton", "norm": "layer"}),
    ],
    ids=str,
)
def test_outputs_and_gradients_follow_the_equations(shape, options):
    model = Model(**options)
    if options.get("kernels") and torch.cuda.is_available():
        pytest.skip("`make gpu-check` covers the kernels on a GPU")
    wanted = expected(model, shape)
    assert_close(results(model, model, shape), wanted, 5e-5)


WAYS_TO_CHECKPOINT = {
    "sublayers": lambda layer, stream: layer(stream, lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "sublayers, reentrant": lambda layer, stream: layer(stream, lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "layers": lambda layer, stream: checkpoint(layer, stream, use_reentrant=False),
    "nested": lambda layer, stream: checkpoint(WAYS_TO_CHECKPOINT["sublayers"], layer, stream, use_reentrant=False),
}


@pytest.mark.parametrize("block_size", [1, 3, 4])
@pytest.mark.parametrize("way", WAYS_TO_CHECKPOINT)
def test_activation_checkpointing_changes_no_gradient(way, block_size):
    model = Model(block_size, run=WAYS_TO_CHECKPOINT[way])
    wanted = expected(model)
    assert_close(results(model, model), wanted, 5e-5)


def test_a_checkpointed_pass_without_backward_is_freed():
    streams = []

    def run(layer, stream):
        streams.append(weakref.ref(stream))
        return checkpoint(layer, stream, use_reentrant=False)

    Model(run=run)(torch.ones(2, 5))
    assert streams and not any(stream() for stream in streams)


def test_checkpoints_that_would_lose_gradients_are_refused():
    with pytest.raises(RuntimeError, match="use_reentrant=False"), pytest.warns(UserWarning):
        Model(run=lambda layer, stream: checkpoint(layer, stream, use_reentrant=True))(torch.ones(5))
    model = Model(run=WAYS_TO_CHECKPOINT["layers"])
    model.layers[1].norms[0] = model.layers[0].norms[0]
    with pytest.raises(RuntimeError, match="must be its own"):
        model(torch.ones(5)).sum().backward()


@pytest.mark.parametrize("kernels", ["triton", *slow("torch")])
def test_it_compiles_as_one_graph(kernels):
    model = Model(run=WAYS_TO_CHECKPOINT["sublayers"], kernels=kernels)
    wanted = expected(model, (2,))
    assert_close(results(model, torch.compile(model, fullgraph=True, backend="aot_eager"), (2,)), wanted, 5e-5)


def test_autocast_leaves_the_reads_in_the_streams_precision():
    model, embedding = Model(), noise("embedding", (4, HIDDEN))
    found = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            stream = model.depth.start(embedding)
            for number in range(8):
                stream.read()
                stream.write(noise(str(number), (4, HIDDEN)).bfloat16())
            found.append(stream.read(model.norm))
    assert found[1].dtype == torch.float32 and torch.equal(*found)
    wanted = expected(model)
    assert_close(results(model, torch.autocast("cpu")(model)), wanted, 0.1)


def test_it_starts_from_the_meta_device():
    with torch.device("meta"):
        depth = AttnRes(HIDDEN, 2, 1)
        assert depth.start(torch.empty(3, HIDDEN)).read(nn.RMSNorm(HIDDEN)).shape == (3, HIDDEN)
    depth.to_empty(device="cpu").reset_parameters()
    assert depth.queries.shape == (3, HIDDEN) and not depth.queries.any() and depth.key_gains.eq(1).all()


def test_a_norms_hooks_run():
    norm, embedding = nn.RMSNorm(HIDDEN), noise("embedding", (HIDDEN,))
    norm.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.allclose(AttnRes(HIDDEN, 2, 1).start(embedding).read(norm), norm(embedding))


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("w", "before read"),
        ("rr", "twice at sublayer 0"),
        ("rwrwrw", "all 2 sublayers"),
        ("rwrwrr", "start"),
        ("rx", r"\[3, 5\]"),
        ("n", "width 5"),
    ],
)
def test_a_call_out_of_turn_or_of_the_wrong_width_says_so(calls, message):
    stream = AttnRes(HIDDEN, 2, 2).start(torch.ones(3, HIDDEN))
    actions = {
        "r": stream.read,
        "w": lambda: stream.write(torch.ones(3, HIDDEN)),
        "x": lambda: stream.write(torch.ones(3, 5)),
        "n": lambda: stream.read(nn.RMSNorm(5)),
    }
    for call in calls[:-1]:
        actions[call]()
    with pytest.raises((RuntimeError, ValueError), match=message):
        actions[calls[-1]]()


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="block_size=0"):
        AttnRes(8, 2, 0)
    with pytest.raises(ValueError, match="hidden=8"):
        AttnRes(8, 2, 1).start(torch.ones(2, 4))
    with pytest.raises(ValueError, match="holds no AttnRes"):
        parameter_groups(nn.Linear(1, 1), 1e-4)


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({"lr": 0.01}, [0.01, 0.002, 0.01]),
        ({"lr": 1e-3}, [1e-3] * 3),
        ({"lr": 0.01, "query_lr": 0.005}, [0.01, 0.005, 0.01]),
        ({"query_lr": 0.005}, [0.5, 0.005, 0.5]),
    ],
)
def test_the_queries_rate_is_capped_unless_it_is_given(given, rates):
    model = nn.Sequential(nn.Linear(2, 2), AttnRes(2, 2, 1))
    optimizer = torch.optim.AdamW(parameter_groups(model, **given), lr=0.5)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates)
    with pytest.raises(TypeError, match="lr="):
        parameter_groups(model)


def sharded_gradients():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    inputs, found = noise("inputs", (2, 3, 5))[dist.get_rank()], []
    for way in ("ddp", "fsdp", "fsdp with checkpoints"):
        wrapped = model = Model()
        names = [name for name, _ in model.named_parameters()]
        if way == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model)
        else:
            if "checkpoints" in way:
                model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
            for module in (*model.layers, model.depth, model):
                fully_shard(module)
        for _ in range(2):
            model.zero_grad()
            (2 * wrapped(inputs) * noise("direction", (2, 3, HIDDEN))[dist.get_rank()]).sum().backward()
        gradients = [each.grad if way == "ddp" else each.grad.full_tensor() for each in model.parameters()]
        found.append(dict(zip(names, gradients, strict=True)))
    return found


def test_ddp_and_fsdp2_give_one_processes_gradients():
    wanted = expected(Model())
    del wanted["output"]
    for found in run_ranks(2, sharded_gradients)[0]:
        assert_close(found, wanted, 5e-5)


def test_importing_it_loads_no_trainer():
    code = "import sys; from attnres_train import AttnRes; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60).stdout
    assert "torch" in loaded and not {"hydra", "omegaconf", "megatron", "wandb", "transformers"} & set(loaded.split())
