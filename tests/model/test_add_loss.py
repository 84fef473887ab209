"""Terms that a user's own sublayer adds to the objective."""

import pytest
import torch

from attnres_parallel.params import buckets
from attnres_parallel.runtime.named_values import NamedAllReduce
from attnres_train.config import targets
from attnres_train.extend import AuxOutputs
from ranks import run_command, run_ranks
from small import assert_close, engine_for, gradients_of, metrics_of, perturb, random_batch, small_config, state_of
from turns import slow

# Only the first stage of a pipeline has the sublayer, so the other ranks do not know its names.
KEYS = "model.custom.mine._target_=penalised.Penalised model.mlp=mine model.moe.dense_layers=1"
MIX = "layers.0.mlp.mix"


def second_step(keys, watches=False):
    """The first step has counted each weight's gradients, so this one starts its buckets early."""
    targets.allow(["penalised"])
    buckets.FEWEST_ELEMENTS = 1
    config = small_config(f"{KEYS} {keys}")
    with engine_for(config) as engine:
        perturb(engine)
        batch, inputs = engine.own_rows(random_batch(config, scored=[16, 3, 0, 9])), []
        engine.compute_gradients(batch)
        if watches:
            engine.model.stage(0).sublayer(1).register_forward_pre_hook(
                lambda _, given: inputs.append(given[0].detach())
            )
        return engine.compute_gradients(batch), gradients_of(engine), state_of(engine), inputs


@pytest.fixture(scope="module")
def one_process():
    return run_ranks(1, second_step, "train.micro_batch=4", True)[0]


def test_the_terms_and_their_gradients_are_those_of_their_formulas(one_process):
    result, gradients, state, (inputs,) = one_process
    mix = state[f"weight/{MIX}"].double().requires_grad_()
    terms = {"activity": 0.3 * (inputs.double() @ mix.T).tanh().square().mean(), "size": 0.2 * mix.square().sum()}
    (expected,) = torch.autograd.grad(sum(terms.values()), mix)
    logged = {name: term.item() for name, term in terms.items()} | {"constant": 0.25}
    assert {name: result.metrics[name] for name in logged} == pytest.approx(logged, rel=1e-6)

    plain, without, _, _ = run_ranks(1, second_step, "model.custom.mine.activity=0 model.custom.mine.size=0")[0]
    assert plain.loss == pytest.approx(result.loss, rel=1e-6)
    assert_close({MIX: gradients[MIX] - without[MIX]}, {MIX: expected}, 5e-5)


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, "parallel.pp=2 train.recompute=full"),
        *slow(
            (4, "parallel.pp=2 parallel.schedule=zbv"),
            (4, "parallel.tp=2 parallel.cp=2 train.recompute=full"),
            (2, "parallel.engine=deepspeed parallel.zero=3"),
        ),
    ],
)
def test_every_layout_equals_one_process(one_process, world, layout):
    expected, gradients, _, _ = one_process
    for result, found, _, _ in run_ranks(world, second_step, layout):
        assert result.metrics == pytest.approx(expected.metrics, rel=1e-6)
        assert_close(found, gradients, 5e-5)


def sums_with_a_late_name():
    with engine_for(small_config()) as engine:
        total, rank = NamedAllReduce(engine.groups), engine.groups.rank
        return [
            total({"a": torch.tensor(1.0)} | ({"late": 5.0} if (step, rank) == (1, 1) else {})) for step in range(3)
        ]


def test_a_name_that_one_rank_gives_in_a_later_step_reaches_all():
    assert run_ranks(2, sums_with_a_late_name) == [[{"a": 2}, {"a": 2, "late": 5}, {"a": 2, "late": 0}]] * 2


def test_a_run_logs_them_and_leaves_them_out_of_its_losses(train, tmp_path):
    train(2, f"{KEYS} parallel.pp=2 train.steps=2")
    rows = metrics_of(tmp_path / "run")
    assert [row["constant"] for row in rows] == [0.25, 0.25] and all(row["activity"] > 0 for row in rows)
    assert run_command(1, "generate", tmp_path / "run", "--prompt", "a", "--import", "penalised")[0].code == 0


@pytest.mark.parametrize("name", ["loss", "lr", "val_loss"])
def test_the_name_of_one_of_our_metrics_is_refused(train, name):
    assert f"cannot use the name {name}" in train(1, f"{KEYS} model.custom.mine.logged_as={name}", code=2).stderr


@pytest.mark.parametrize(("name", "value"), [("mine", torch.ones(3)), ("mine", 1.0), (torch.ones(()), "mine")])
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match="add_loss"):
        AuxOutputs().add_loss(name, value)
