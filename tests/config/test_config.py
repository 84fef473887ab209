"""Composing a configuration from groups, files and overrides, and refusing a wrong one."""

from pathlib import Path

import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.config.compose import SHIPPED
from attnres_train.config.traits import Affects, MayChange
from attnres_train.config.typed import key_types
from attnres_train.loading import load_config, load_sweep
from attnres_train.schema.config import Config, to_yaml
from attnres_train.schema.keys import is_non_semantic, may_change, traits_of
from attnres_train.schema.reference import reference


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return str(path)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_shipped_config_composes_and_survives_saving(path, tmp_path):
    source = [f"model.source={Path(__file__).parents[1]}/fixtures/export_1"] if path.stem == "auto" else []
    config = load_config([f"{path.parent.name}={path.stem}", *source])
    assert load_config(name=write(tmp_path / "config.yaml", to_yaml(config))) == config


def test_the_page_of_keys_is_current():
    page = (Path(__file__).parents[2] / "docs" / "keys.md").read_text()
    assert page == reference() + "\n", "run `make docs`"
    assert [key for key in key_types(Config) if f"`{key}`" not in page] == []


def test_numbers_mean_the_same_in_a_file_an_override_and_a_saved_config(tmp_path):
    from_file = load_config(name=write(tmp_path / "a.yaml", "optim: {lr: 1e-4, eps: 1e-10}\ntrain: {steps: 1e4}"))
    assert from_file == load_config(["optim.lr=1e-4", "optim.eps=1e-10", "train.steps=1e4"])
    assert from_file == load_config(name=write(tmp_path / "saved.yaml", to_yaml(from_file)))
    assert (from_file.optim.lr, repr(from_file.train.steps)) == (1e-4, "10000")


@pytest.mark.parametrize(
    "defaults",
    [
        "",
        "defaults: [{model: tiny}, {residual: block}, _self_]",
        "defaults: [{override model: tiny}]",
        "defaults: [{override /optim: muon}]",
    ],
)
def test_a_users_file_needs_only_what_it_changes(tmp_path, defaults):
    write(tmp_path / "attnres.yaml", f"{defaults}\nmodel: {{layers: 7}}\nrun:\n  dir: runs/${{residual.name}}")
    config = load_config(["model=tiny", "residual=full", "train.steps=3"], [str(tmp_path)], "attnres")
    assert config == load_config(["model.layers=7", "residual=full", "run.dir=runs/full", "train.steps=3"])


def test_a_users_groups_and_files_build_on_each_other(tmp_path):
    write(tmp_path / "model" / "deep.yaml", "defaults: [tiny, _self_]\nlayers: 9")
    write(tmp_path / "cluster" / "big.yaml", "# @package _global_\nparallel: {pp: 4}")
    write(tmp_path / "common.yaml", "train: {steps: 5, seq_len: 32}")
    mine = write(tmp_path / "mine.yml", "defaults: [common, {model: deep}, {optim: adamw}]\ntrain: {steps: 6}")
    expected = ["model.layers=9", "optim=adamw", "train.steps=6", "train.seq_len=32", "parallel.pp=4"]
    assert load_config(["+cluster=big"], name=mine) == load_config(expected)


@pytest.mark.parametrize("word", ["experiment=mine", "+experiment=mine"])
def test_the_command_line_wins_over_an_experiment_whose_block_size_survives(tmp_path, word):
    text = "# @package _global_\ndefaults: [{override /residual: full}]\nresidual: {block_size: 6}"
    write(tmp_path / "experiment" / "mine.yaml", text)
    assert load_config([word], [str(tmp_path)]).residual.name == "full"
    residual = load_config(["residual=prenorm", word], [str(tmp_path)]).residual
    assert (residual.name, residual.block_size) == ("prenorm", 6)


@pytest.mark.parametrize(
    ("saved", "chosen"),
    [("", "residual=full_sigmoid optim=adamw"), ("model=tiny_hybrid", "model=tiny"), ("", "experiment=paper_194m")],
)
def test_groups_on_the_command_line_win_over_a_saved_config(tmp_path, saved, chosen):
    name = write(tmp_path / "config.yaml", to_yaml(load_config([*saved.split(), "run.seed=5"])))
    assert load_config(chosen.split(), name=name) == load_config([*chosen.split(), "run.seed=5"])


def test_a_home_folder_is_expanded():
    config = load_config(["run.dir=~/run", "data.paths=[~/text]", "experiment=null"])
    assert (config.run.dir, *config.data.paths) == (f"{Path.home()}/run", f"{Path.home()}/text")


@pytest.mark.parametrize("path", ["runs/lr=3e-4", "运行/第一", "my runs/a (1)", "007", "1e4", "true"])
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_paths_are_taken_as_typed(path, quote, tmp_path):
    config = load_config([f"run.dir={quote}{path}{quote}", f"data.paths=[b, {quote}{path}{quote}]"])
    assert (config.run.dir, config.data.paths) == (path, ("b", path))
    assert load_config(name=write(tmp_path / "config.yaml", to_yaml(config))) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    name = write(tmp_path / "a.yaml", "train:\r\n  steps: 7\r\nrun:\r\n  dir: é\r\n", encoding)
    assert load_config(name=name) == load_config(["train.steps=7", "run.dir=é"])
    write(tmp_path / "experiment" / "mine.yaml", "# @package _global_\r\nrun:\r\n  dir: é\r\n", encoding)
    assert load_config(["experiment=mine"], [str(tmp_path)]) == load_config(["run.dir=é"])


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("train.stpes=5", "train.stpes=5. Did you mean train.steps"),
        ("+train.stpes=5", "Did you mean train.steps"),
        ("++optim.learning_rate=5", "Unknown key optim.learning_rate"),
        ("train.lr=5", "Did you mean optim.lr"),
        ("steps=5", "Did you mean train.steps"),
        ("residul=full", "Did you mean residual"),
        ("residual=blok", r"residual=blok does not exist \(there are: block, "),
        ("experiment=nope", "experiment=nope does not exist"),
        ("optim.lr=nan", "optim.lr=nan must be a finite number"),
        ("optim.lr=-1", "optim.lr=-1 must be at least 0"),
        ("optim.lr=fast", "optim.lr='fast' must be a finite number"),
        ("train.steps=2.5", "train.steps=2.5 must be a whole number"),
        ("train.steps=true", "train.steps=True must be a whole number"),
        ("train.steps=1,2", "several values"),
        ("train.steps=[1", "Cannot read the value in train.steps"),
        ("train.steps", "not of the form key=value"),
        ("train.steps.x=1", "train.steps"),
        ("train=5", "train=5 must be a section"),
        ("train.dtype=float16", "must be one of: auto, float32, bfloat16"),
        ("parallel.block_cache=maybe", "must be true or false"),
        ("residual.block_size=0", "residual.block_size=0 must be at least 1"),
        ("residual.name=blok", "residual.name=blok must be one of: block, denseformer"),
        ("residual.heads=5", "residual.heads=5 must divide model.hidden=128"),
        ("model.attention=[kda,mha]", r"model.attention\[1\]=mha must be one of"),
        ("model.attention=[]", "names no kind"),
        ("data.weights=[1,2]", "a weight to each of the 0 sources"),
        ("data.phases=[{first:3}]", r"Unknown key data.phases\[0\].first. It takes: first_step, after_tokens, weights"),
        ("data.skip_steps=[3,5]", "must hold pairs"),
        ("wandb.api_key=hunter2", "^Unknown key wandb.api_key. Credentials(?!.*hunter2)"),
        ("model.kv_heads=3", "model.heads=4 must be a multiple of model.kv_heads=3"),
        ("model.hidden=100", "model.hidden=100 must be a multiple of 8.*104"),
        ("model.moe.top_k=9", "model.moe.top_k=9 cannot exceed"),
        ("run.dir=${nope}", "run.dir"),
        ("model.dropout=0.1", "model.dropout=0.1. model takes: .*layers, hidden"),
        ("data.weights={web:-1}", "data.weights.web=-1 must be at least 0"),
        ("data.phases=[5]", r"data.phases\[0\]=5 must be a section, with keys such as data.phases\[0\].first_step"),
        ("data.phases=[{first_step:5}]", r"data.phases\[0\].weights has no default"),
        ("profile.ranks={web:1}", r"profile.ranks=.* must be a list"),
        ("train.global_batch=1e9", "train.global_batch=1000000000.0 must be at least 1 and at most"),
        ("model.layers=100000", "model.layers=100000 must be .* at most 512"),
        ("train.seq_len=10000000", "train.seq_len=10000000 must be .* at most"),
        ("data.skip_steps=[[1,1e9]]", "data.skip_steps leaves out over"),
        pytest.param(f"train.steps={'[' * 3000}", "Cannot read the value", id="nested"),
    ],
)
def test_bad_overrides(override, complaint):
    with pytest.raises(InputError, match=complaint):
        load_config([override])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("train: {stpes: 5}", "train.stpes=5. Did you mean train.steps"),
        ("train.steps: 5", "nest it"),
        ("train: {steps: 5}\ntrain: {seq_len: 8}", "a.yaml.*duplicate key train"),
        ("train:\n\tsteps: 5", "a.yaml.*line 2.*spaces, not tabs"),
        ("- train", "a.yaml must hold keys"),
        ("wandb: {mode: off}", "wandb.mode=False must be one of"),
        ("residual: full", "`residual: full`.*defaults"),
        ("hydra: {run: {dir: x}}", "`hydra` section"),
        ("model: {layers: '???'}\ndefaults: [{model: null}]", "layers"),
        ("defaults: [missing]", "missing"),
        ("defaults:\n  - model: tiny\n    residual: full", "model and residual in one entry. .*own `- `"),
        ("defaults: [{residual: full}, {override /residual: prenorm}]", "chooses residual twice"),
        ("defaults: [{modle: tiny}]", "no group modle. The groups are: model, residual"),
        ("defaults:\n  - model:tiny", "model:tiny is no config. .*a space after the colon"),
        ("defaults: [a]", "includes itself"),
        ("run:\n  dir:", "run.dir has no value. .*leave it out"),
        ("train:\n  # steps: 5", "train has no value. .*leave it out"),
        ("data:\n  val_paths:", "data.val_paths has no value"),
        ("data: {val_paths: {web: a}}", "data.val_paths=.* must be a list"),
        ("run: {time_limit_minutes: 1:30}", "run.time_limit_minutes='1:30' must be a finite number"),
        pytest.param(f"run: {'[' * 5000}{']' * 5000}", "nested over 32 levels", id="nested"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "values",
            id="aliases",
        ),
    ],
)
def test_bad_files(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        load_config(name=write(tmp_path / "a.yaml", text))


def test_a_key_that_a_file_leaves_open_does_not_take_its_default(tmp_path):
    name = write(tmp_path / "a.yaml", "run:\n  dir: ???")
    with pytest.raises(InputError, match=r"leaves run\.dir open.*Add run\.dir="):
        load_config(["run.seed=1"], name=name)
    assert load_config(["run.dir=runs/mine"], name=name).run.dir == "runs/mine"


def test_a_file_in_a_windows_code_page(tmp_path):
    with pytest.raises(InputError, match=r"a\.yaml.*Save it as UTF-8"):
        load_config(name=write(tmp_path / "a.yaml", "# café\ntrain: {steps: 5}", "cp1252"))


def test_a_choice_that_builds_on_a_shipped_one_of_its_own_name(tmp_path):
    write(tmp_path / "model" / "tiny.yaml", "defaults: [tiny, _self_]\nlayers: 9")
    with pytest.raises(InputError, match=r"includes itself.*another name"):
        load_config([], [str(tmp_path)])


@pytest.mark.parametrize(
    ("world", "overrides", "complaint"),
    [
        (3, "parallel.pp=2", "parallel.pp=2 .* the job has 3. Launch a multiple of 2"),
        (1, "parallel.pp=0", "parallel.pp=0 must be at least 1"),
        (4, "parallel.pp=4 parallel.vpp=3", "makes 12 stage.*model.layers=4 has only 8"),
        (2, "parallel.pp=2 parallel.vpp=2 parallel.schedule=1f1b", "parallel.schedule=1f1b .* parallel.vpp=2"),
        (2, "parallel.pp=2 parallel.vpp=3 parallel.schedule=zbv", "parallel.schedule=zbv .* parallel.vpp=3"),
        (2, "parallel.pp=2 parallel.cuts=[2,4]", "must have 1 entries"),
        (3, "parallel.pp=3 parallel.cuts=[4,4]", "must rise strictly"),
        (2, "parallel.pp=2 parallel.cuts=[9]", "within 0 to 8"),
        (3, "", "train.global_batch=16 must be a multiple of train.micro_batch=2 x 3 .* Set it to 18"),
        (4, "parallel.pp=2 parallel.ep=4", "parallel.ep=4 must divide the 2 rank"),
        (16, "parallel.ep=16", "model.moe.experts=8 must be a multiple of parallel.ep=16"),
        (2, "parallel.ep=2 model.moe.experts=0", "parallel.ep=2 spreads experts"),
        (4, "parallel.tp=4", "model.kv_heads=2 must be a multiple of parallel.tp=4"),
        (8, "parallel.tp=8 model.attention=[mla]", "model.heads=4 must be a multiple of parallel.tp=8"),
        (8, "parallel.cp=8 train.seq_len=24", "train.seq_len=24 must be a multiple of 2 x parallel.cp=8"),
        (
            3,
            "parallel.cp=3 train.seq_len=24 model.attention=[kda]",
            "must be a multiple of the 3 ranks that share a head",
        ),
        (8, "parallel.cp=8 model.backend=te", "model.backend=te cannot divide attention among the 2 ranks"),
        (1, "train.global_batch=1e6", "500000 microbatches a step, over the limit"),
        (2, "parallel.cp=2 train.seq_len=33", "train.seq_len=33"),
    ],
)
def test_impossible_layouts(world, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        load_config(overrides.split()).layout(world)


def test_leading_zeros_make_no_octal_number(tmp_path):
    config = load_config(name=write(tmp_path / "a.yaml", "train: {steps: 0100, seq_len: 089}\nwandb: {name: 007}"))
    assert (config.train.steps, config.train.seq_len, config.wandb.name) == (100, 89, "007")
    assert load_config(["train.steps=0100"]).train.steps == 100


def test_any_file_may_leave_a_key_open(tmp_path):
    write(tmp_path / "experiment" / "mine.yaml", "# @package _global_\noptim:\n  lr: ???")
    with pytest.raises(InputError, match=r"leaves optim\.lr open"):
        load_config(["experiment=mine"], [str(tmp_path)])
    assert load_config(["experiment=mine", "optim.lr=0.5"], [str(tmp_path)]).optim.lr == 0.5


def test_a_folder_of_data_or_a_run_is_no_group(tmp_path):
    write(tmp_path / "steps" / "notes.txt", "")
    write(tmp_path / "seed" / "config.yaml", "{}")
    write(tmp_path / "seed" / "run.json", "{}")
    for key, meant in {"steps": "train.steps", "seed": "run.seed"}.items():
        with pytest.raises(InputError, match=f"Did you mean {meant}"):
            load_config([f"{key}=5"], name=write(tmp_path / "a.yaml", "{}"))


@pytest.mark.parametrize(
    ("word", "on", "off"),
    [
        ("optim.decay_fraction=0.5", "optim.schedule=wsd", "optim.schedule=cosine"),
        ("stages.a.optim.decay_shape=sqrt", "stages.a.optim.schedule=wsd", "optim.schedule=linear"),
        ("optim.momentum=0.5", "optim.name=muon", "optim.name=adamw"),
        ("optim.eps=0.1", "optim.name=adamw", "optim._target_=a.B"),
        (
            "model.rope_scaling.beta_fast=8.5",
            "model.rope_scaling.rope_type=yarn",
            "model.rope_scaling.rope_type=llama3",
        ),
        ("model.swa.window=8", "model.attention=[gqa,swa]", "model.attention=[gqa]"),
        ("model.mtp_weight=0.1", "model.mtp_layers=1", "model.mtp_layers=0"),
    ],
)
def test_a_key_of_another_mode_is_refused_unless_a_later_layer_has_switched_it_off(word, on, off):
    common = ["stages.a.first_step=5", *["model.rope_scaling.original_max_position_embeddings=8"] * ("rope" in word)]
    with pytest.raises(InputError, match=f"{word.removeprefix('stages.a.')} would have no effect"):
        load_config([*common, off, word])
    load_config([*common, on, word])
    load_config([*common, word, off])


def test_a_key_of_another_mode_is_refused_in_a_file_but_not_in_a_saved_one_or_if_a_sweep_uses_it(tmp_path):
    own = write(tmp_path / "a.yaml", "optim: {decay_fraction: 0.5, schedule: linear}")
    with pytest.raises(InputError, match=r"Set optim\.schedule=wsd"):
        load_config(name=own)
    saved = to_yaml(load_config(["optim.schedule=constant"], name=own))
    assert load_config(name=write(tmp_path / "saved.yaml", saved)).optim.decay_fraction == 0.5
    assert len(load_sweep(["optim.schedule=cosine,wsd", "optim.decay_fraction=0.5"], [], None)) == 2
    with pytest.raises(InputError, match="no effect"):
        load_sweep(["optim.schedule=cosine,linear", "optim.decay_fraction=0.5"], [], None)


FULL = "defaults: [{experiment: paper_48b_full}]\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train: {steps: 100}", "train.steps=100"),
        ("optim: {decay_fraction: 0.5}", "optim.decay_fraction=0.5"),
        ("data: {weights: {quality: 1}}", "data.weights={quality:1}"),
        ("data: {weights: [1, 2, 3]}", "data.weights=[1,2,3]"),
        ("stages: {}", "stages={}"),
        ("stages: {a: {first_step: 9}}", "stages={a:{first_step:9}}"),
        ("stages: {long_context: null}", "stages.long_context=null"),
        ("stages: {long_context: {after_tokens: 1.3e12}}", "stages.long_context.after_tokens=1.3e12"),
        ("stages: {long_context: {data: {weights: {long: 1}}}}", "stages.long_context.data.weights={long:1}"),
        ("stages: {mid_training: {optim: {warmup_tokens: 5}}}", "stages={mid_training:{optim:{warmup_tokens:5}}}"),
    ],
)
def test_a_key_means_the_same_in_any_file_as_on_the_command_line(tmp_path, text, words):
    expected = load_config(["experiment=paper_48b_full", words])
    assert expected != load_config(["experiment=paper_48b_full"])
    assert load_config(name=write(tmp_path / "a.yaml", FULL + text)) == expected
    write(tmp_path / "experiment" / "mine.yaml", f"# @package _global_\ndefaults: [paper_48b_full, _self_]\n{text}")
    assert load_config(["experiment=mine"], [str(tmp_path)]) == expected


def test_a_later_layer_replaces_a_key_whole_and_clears_its_alternatives(tmp_path):
    text = "train: {steps: 100}\ndata: {weights: {quality: 1}}\nstages: {long_context: {data: {weights: {long: 1}}}}"
    config = load_config(name=write(tmp_path / "a.yaml", FULL + text))
    assert (config.train.steps, config.train.tokens, config.data.weights) == (100, None, {"quality": 1})
    assert list(config.stages) == ["mid_training", "long_context"]
    assert config.stages["long_context"].changes == {
        "parallel": {"cp": 8},
        "data": {"weights": {"long": 1}},
        "train": {"seq_len": 32768, "global_batch": 256},
    }
    assert not load_config(name=write(tmp_path / "a.yaml", FULL + "stages: {}")).stages
    assert load_config(["experiment=paper_48b_full", "data.weights.long=2"]).data.weights == {"web": 1, "long": 2}
    assert load_config(["data.paths=[a,b]", "data.paths.1=c"]).data.paths == ("a", "c")
    assert load_config(["optim._target_=mine.Lion", "optim.name=adamw"]).optim.name == "adamw"


def test_a_file_that_gives_one_thing_in_two_ways_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"sets train\.steps and train\.tokens"):
        load_config(name=write(tmp_path / "a.yaml", "train: {steps: 100, tokens: 1e6}"))


def test_a_number_may_be_quoted_or_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "1e3")
    config = load_config(name=write(tmp_path / "a.yaml", 'optim: {lr: "0.001"}\ntrain:\n  steps: ${oc.env:STEPS}'))
    assert (config.optim.lr, config.train.steps) == (0.001, 1000)


def test_a_keys_traits_are_its_own_or_else_its_sections():
    keys = key_types(Config)
    resumable = {key for key in keys if may_change(key, MayChange.ON_RESUME)}
    fixed = {key for key in keys.keys() - resumable if not key.startswith(("model.", "residual."))}
    assert fixed == {"run.seed", "train.seq_len", "optim.name", "optim._target_", "optim.mup_width", "optim.mup_layers"}
    assert set(filter(is_non_semantic, keys)) <= resumable
    assert not any(Affects.FUNCTION in traits_of(key) for key in resumable)
    by_stage = ["parallel.tp", "parallel.engine", "data.weights.web", "model.rope_scaling.factor", "model.layers"]
    assert [may_change(key, MayChange.IN_STAGE) for key in by_stage] == [True, False, True, True, False]
