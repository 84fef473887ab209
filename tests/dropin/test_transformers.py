"""`add_attnres` on transformers' own models."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModel, AutoModelForCausalLM

from attnres_train import add_attnres, parameter_groups
from families import VARIANTS, family_model
from small import assert_close, noise
from turns import slow

IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
each_family = pytest.mark.parametrize(
    "variant", [name for name in VARIANTS if name not in ("moonlight", "qwen3_moe_renormalised")]
)


def trained(variant):
    model = add_attnres(family_model(variant), 3)
    for parameter in (each for group in parameter_groups(model, 0)[1:] for each in group["params"]):
        parameter.data.add_(noise("depth", parameter.shape), alpha=0.3)
    return model


def gradients(model):
    model.train().zero_grad()
    model(IDS, labels=IDS).loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@each_family
@pytest.mark.parametrize("block_size", [1, 4])
def test_it_starts_as_the_same_function(variant, block_size):
    model = family_model(variant)
    before, wanted = model(IDS, output_hidden_states=True), gradients(model)
    assert add_attnres(model, block_size) is model
    after = model.eval()(IDS, output_hidden_states=True)
    torch.testing.assert_close(
        (after.logits, after.hidden_states), (before.logits, before.hidden_states), atol=1e-5, rtol=0
    )
    found = gradients(model)
    assert found.pop("model.layers.0.depth.queries")[1:].norm(dim=1).gt(0).all()
    del found["model.layers.0.depth.key_gains"]
    assert_close(found, wanted, 5e-5)


@each_family
def test_a_saved_folder_loads_with_its_queries_and_generates_with_its_cache(variant, tmp_path):
    model = trained(variant)
    assert not torch.allclose(model(IDS).logits, family_model(variant)(IDS).logits, atol=1e-2)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-6, rtol=0)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0], atol=1e-6, rtol=0)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (loaded.generate(IDS, use_cache=use, **options).logits for use in (True, False))
    torch.testing.assert_close(cached, uncached, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification"])
def test_a_saved_folder_takes_a_classifiers_head(head, tmp_path):
    model = trained("llama")
    model.save_pretrained(tmp_path)
    assert torch.equal(getattr(transformers, head).from_pretrained(tmp_path).model(IDS)[0], model.model(IDS)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    model, calls = trained("qwen3_moe"), []
    wanted = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model), wanted, 5e-5)
    assert len(calls) == 2


def test_a_checkpoint_around_the_layers_changes_no_gradient_and_leaks_nothing():
    model, outputs = trained("llama"), []
    wanted = gradients(model)
    model.config.use_cache = False
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)
    found = {name.replace("_checkpoint_wrapped_module.", ""): value for name, value in gradients(model).items()}
    assert_close(found, wanted, 5e-5)
    model(IDS)
    gc.collect()
    assert len(outputs) == 3 and not any(output() is not None for output in outputs)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_hooks_see_and_steer_the_hidden_states_of_the_original(checkpointed):
    def steered(model):
        seen, vector = [], noise("steering", (model.config.hidden_size,)).requires_grad_()
        first, second = model.model.layers[:2]
        first.register_forward_hook(lambda _, __, output: seen.append(output.add_(vector).detach().clone()))
        second.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
        if checkpointed:
            model.gradient_checkpointing_enable()
        output = model.train()(IDS, labels=IDS)
        output.loss.backward()
        return {"seen": seen[0], "logits": output.logits.detach(), "gradient": vector.grad}

    assert_close(steered(add_attnres(family_model("llama"), 3)), steered(family_model("llama")), 1e-5)


def test_an_early_exit_drafts_for_the_whole_model():
    model = trained("llama")
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(IDS[:1], assistant_early_exit=1, **options), model.generate(IDS[:1], **options))
    del model.model.layers[1]
    with pytest.raises(RuntimeError, match="Layer 2 runs in the place of layer 1"):
        model(IDS)


@pytest.mark.parametrize("way", ["in place", *slow("wrapped", "whole")])
def test_a_deep_model_compiles_to_a_few_graphs(way):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 256}
    layers = 3 if way == "whole" else 12
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
    add_attnres(model, 3).model.layers[0].depth.queries.data.normal_()
    wanted, compiler = gradients(model), CompileCounter()
    torch.compiler.reset()
    if way == "whole":
        model.compile(backend=compiler, fullgraph=True)
    for number, layer in enumerate(model.model.layers):
        if way == "in place":
            layer.compile(backend=compiler)
        elif way == "wrapped":
            model.model.layers[number] = torch.compile(layer, backend=compiler)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        found = {name.replace("_orig_mod.", ""): value for name, value in gradients(model).items()}
    assert_close(found, wanted, 1e-6)
    assert 1 <= compiler.frame_count <= (1 if way == "whole" else 4)


def test_a_converted_model_can_be_copied():
    model = trained("llama")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(IDS).logits, model(IDS).logits)


def test_the_familys_own_class_refuses_a_saved_folder(tmp_path):
    trained("llama").save_pretrained(tmp_path)
    with pytest.raises(KeyError, match="this model has Attention Residuals"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == ("attnres_llama", ["AttnResLlamaForCausalLM"])


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe"])
def test_a_folder_that_release_0_2_saved_loads_whole(variant):
    folder = Path(__file__).parents[1] / "fixtures" / "added_0.2" / variant
    logits = AutoModelForCausalLM.from_pretrained(folder)(IDS[:1] % 16).logits[0, -1]
    assert logits.tolist() == pytest.approx(json.loads((folder / "last_logits.json").read_text()), abs=1e-5)


def test_another_program_cannot_load_it_as_prenorm(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = trained("qwen3_moe")
    model.save_pretrained(tmp_path)
    code = f"""
import torch
from transformers import AutoModelForCausalLM as Auto
try:
    Auto.from_pretrained({str(tmp_path)!r}, trust_remote_code=False)
except ValueError:
    model = Auto.from_pretrained({str(tmp_path)!r}, trust_remote_code=True)
    print(model(torch.tensor({IDS.tolist()})).logits.sum().item())
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert float(printed.stdout) == pytest.approx(model(IDS).logits.sum().item(), rel=1e-5), printed.stderr


def test_other_models_are_refused_by_name():
    other = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8))
    with pytest.raises(ValueError, match="GPT2LMHeadModel"):
        add_attnres(other, 2)
    with pytest.raises(ValueError, match="already, with block_size=3"):
        add_attnres(trained("llama"), 2)
    model = family_model("llama")
    with pytest.raises(ValueError, match="block_size=0"):
        add_attnres(model, 0)
    assert torch.equal(model(IDS).logits, family_model("llama")(IDS).logits)
