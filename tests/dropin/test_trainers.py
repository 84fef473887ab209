"""A converted model beside its original, in Trainer, TRL, PEFT, FSDP2 and ZeRO."""

import copy
import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from attnres_parallel.deepspeed.package import load_deepspeed
from attnres_train import add_attnres
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface.tokenizer import tokenizer_files
from families import family_model
from ranks import run_ranks
from small import assert_close, noise
from turns import only, slow

IDS = torch.randint(256, (4, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"]
ARGUMENTS = {
    "use_cpu": True,
    "max_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


def both(variant, folder):
    """The original and the converted model, each loaded from `folder`, which has a tokenizer too."""
    family_model(variant).save_pretrained(folder)
    for name, content in tokenizer_files(load_tokenizer("bytes"), 264).items():
        (folder / name).write_text(json.dumps(content))
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder), add_attnres(load(folder), 3)


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_alike(original, converted):
    """Trains with both trainers: the same first loss, the same parameters and ours, and queries that have moved."""
    for trainer in (original, converted):
        transformers.set_seed(0)
        trainer.train()
    theirs, ours = (trainer.state.log_history[0] for trainer in (original, converted))
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5) and ours["grad_norm"] > 0
    added = trainable(converted.model) - trainable(original.model)
    assert trainable(original.model) < trainable(converted.model)
    assert sorted(name.rpartition(".")[2] for name in added) == ["key_gains", "queries"]
    assert next(converted.model.get_parameter(name) for name in added if name.endswith("queries")).any()


@pytest.mark.parametrize("variant", only(["qwen3_moe"], FAMILIES))
def test_trainer_smooths_labels_as_for_the_original_and_spares_the_depth_weights(variant, tmp_path):
    options = {"label_smoothing_factor": 0.1, "gradient_checkpointing": True, "weight_decay": 5, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(tmp_path / "out", **ARGUMENTS | options | {"max_steps": 1})
    original, converted = (
        transformers.Trainer(model, arguments, train_dataset=ROWS) for model in both(variant, tmp_path)
    )
    assert_alike(original, converted)
    depth = converted.model.model.layers[0].depth
    assert depth.queries.abs().max().item() == pytest.approx(0.002, rel=1e-3)  # Adam's first step is its rate
    assert depth.key_gains.eq(1).all()  # at zero queries they have no gradient, so only a decay would move them
    assert len(original.optimizer.param_groups) == 2


@pytest.mark.parametrize(
    ("variant", "targets"),
    [("llama", None), ("qwen3_moe", "all-linear"), *slow(("qwen3", None), ("deepseek_v3", "all-linear"))],
)
def test_lora_trains_the_depth_weights_and_they_come_back_or_are_refused(variant, targets, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path / "out", learning_rate=0.01, **ARGUMENTS)
    trainers = []
    for model in both(variant, tmp_path):
        adapted = peft.get_peft_model(model, lora := peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets))
        assert not lora.modules_to_save
        trainers.append(transformers.Trainer(adapted, arguments, train_dataset=ROWS))
    assert_alike(*trainers)
    adapted.eval().save_pretrained(adapter := tmp_path / "adapter")

    original, converted = both(variant, tmp_path)
    with pytest.raises(ValueError, match=r"add_attnres\(block_size=3\)"):
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    for other in (original, add_attnres(copy.deepcopy(original), 2)):
        with pytest.raises(ValueError, match=r"add_attnres\(block_size=3\)"):
            peft.PeftModel.from_pretrained(other, adapter)
    peft.PeftModel.from_pretrained(converted, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_an_adapter_on_a_saved_model_loads_by_itself(tmp_path):
    add_attnres(family_model("llama"), 3).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    before = adapted(IDS).logits
    model.model.layers[0].depth.queries.data.normal_()
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(loaded(IDS).logits, adapted(IDS).logits) and not torch.allclose(before, adapted(IDS).logits)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM", peft.TaskType.CAUSAL_LM])
def test_peft_alone_refuses_an_adapter_with_depth_weights(task_type, tmp_path, monkeypatch):
    adapted = peft.get_peft_model(add_attnres(family_model("llama"), 3), peft.LoraConfig(task_type=task_type))
    adapted.save_pretrained(tmp_path / "first")
    again = peft.PeftModel.from_pretrained(add_attnres(family_model("llama"), 3), tmp_path / "first")
    assert again.peft_config["default"].task_type == task_type
    copy.deepcopy(again).save_pretrained(tmp_path / "second")

    unwrapped = classmethod(peft.PeftConfig.from_peft_type.__wrapped__)
    monkeypatch.setattr(peft.config.PeftConfigMixin, "from_peft_type", unwrapped)
    for name in ("first", "second"):
        with pytest.raises(ValueError, match=r"Invalid task type.*import attnres_train.*block_size=3"):
            peft.PeftModel.from_pretrained(family_model("llama"), tmp_path / name)


def test_an_adapter_without_depth_weights_trains_on_as_it_was_saved(tmp_path):
    original, converted = both("llama", tmp_path)
    adapted = peft.get_peft_model(original, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(converted, tmp_path / "adapter", is_trainable=True)
    assert trainable(loaded) == trainable(adapted)
    torch.testing.assert_close(loaded(IDS).logits, adapted(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_resumes_with_its_block_size_and_no_other(lora, tmp_path):
    def trained(block_size, checkpoint=None):
        model = add_attnres(family_model("llama"), block_size) if block_size else family_model("llama")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model
        options = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS | options)
        transformers.Trainer(model, arguments, train_dataset=ROWS).train(checkpoint)
        return model(IDS).logits

    first = str(tmp_path / "checkpoint-1")
    assert torch.equal(trained(3), trained(3, first))
    for block_size, message in [(2, "block_size=2"), (None, "no AttnRes")]:
        with pytest.raises(ValueError, match=rf"block_size=3\), but this model has {message}"):
            trained(block_size, first)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("variant", ["llama", "qwen3_moe"])
def test_trl_trains_it_as_it_does_the_original(variant, method, tmp_path):
    import datasets
    import trl

    row, options, extra = {
        "SFT": ({"text": "a short text"}, {}, {}),
        "DPO": ({"prompt": "a", "chosen": " yes", "rejected": " no"}, {}, {}),
        "GRPO": (
            {"prompt": "a"},
            {"num_generations": 2, "max_completion_length": 4},
            {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]},
        ),
    }[method]
    arguments = getattr(trl, f"{method}Config")(tmp_path / "out", bf16=False, **ARGUMENTS | options)
    data = datasets.Dataset.from_list([row] * 4)
    make = getattr(trl, f"{method}Trainer")
    assert_alike(*(make(model, args=arguments, train_dataset=data, **extra) for model in both(variant, tmp_path)))


def sharded_step(wrapper, checkpointed):
    """Inside a rank: one step of SGD under the wrapper, and without it. All ranks have the same batch."""
    dist.init_process_group("gloo")
    plain = add_attnres(family_model("qwen3"), 3).train()
    plain.model.layers[0].depth.queries.data.add_(noise("depth", plain.model.layers[0].depth.queries.shape), alpha=0.3)
    model, before = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())
    plain(IDS, labels=IDS).loss.backward()
    if checkpointed:
        model.gradient_checkpointing_enable()
    if wrapper.startswith("zero"):
        deepspeed = load_deepspeed(torch.device("cpu"))
        from deepspeed.utils import safe_get_full_fp32_param

        zero = {"stage": int(wrapper[-1]), "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        settings = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "gradient_clipping": 0}
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 1),
            config=settings | {"zero_allow_untested_optimizer": True},
        )
        engine.backward(engine(IDS, labels=IDS).loss)
        engine.step()
        found = {name: before[name] - safe_get_full_fp32_param(value) for name, value in model.named_parameters()}
    elif wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(IDS, labels=IDS).loss.backward()
        found = {name: parameter.grad for name, parameter in model.named_parameters()}
    else:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if "bf16" in wrapper else None)
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=policy)
        model(IDS, labels=IDS).loss.backward()
        found = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    return found, {name: parameter.grad for name, parameter in plain.named_parameters()}


@pytest.mark.parametrize(
    ("wrapper", "checkpointed"),
    [
        ("fsdp", True),
        ("zero3", False),
        *slow(("ddp", True), ("fsdp", False), ("fsdp bf16", True), ("zero1", False), ("zero2", True), ("zero3", True)),
    ],
)
def test_two_ranks_get_the_gradients_of_one(wrapper, checkpointed):
    found, wanted = run_ranks(2, sharded_step, wrapper, checkpointed)[0]
    # ZeRO's gradient is a difference of weights, which has their rounding.
    assert_close(found, wanted, 0.1 if "bf16" in wrapper else 1e-3 if "zero" in wrapper else 5e-5)
