"""`attnres report` on synthetic run folders whose answers are known."""

import base64
import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from attnres_train.commands.main import main
from attnres_train.monitor.depth_plots import depth_figures
from attnres_train.monitor.drawing import as_png
from attnres_train.report.comparison import compare
from attnres_train.report.loss_plots import gap_curves, loss_curves, styles_of
from attnres_train.report.runs import load_runs
from made_up_runs import PFLOPS_DAY, lines, row

PAPER_FITS = {"prenorm": (1.891, 0.057), "block": (1.870, 0.058), "full": (1.865, 0.057)}


def diagnostics(step, sublayers=4):
    mixing = [[read + source / 10 for source in range(read + 1)] for read in range(sublayers + 1)]
    return {
        "step": step,
        "output_rms": [1.0, None, 3.0, 4.0],
        "input_rms": [1.0] * (sublayers + 1),
        "gradient_norm": [0.1] * sublayers,
        "mixing": mixing,
        "depth_weights": [[1.0], [0.1, 0.9], [0.2, 0.8], [0.3, 0.3, 0.4], [0.5, 0.25, 0.25]],
        "entropy": [0.0, 0.3, 0.5, 1.1, 1.0],
    }


@pytest.fixture
def ladder(make_run):
    def make(scheme, fit, computes=(0.7, 2.0, 5.6), block_sizes=(2, 3, 4)):
        for layers, (compute, block_size) in enumerate(zip(computes, block_sizes, strict=False), start=8):
            settings = f"residual.name={scheme} model.layers={layers} residual.block_size={block_size}"
            for seed, noise in enumerate((-0.01, 0.01)):
                loss = fit[0] * compute ** -fit[1] + noise
                make_run(f"{layers}/{scheme}-{block_size}-{seed}", f"{settings} run.seed={seed}", loss, compute)

    return make


def fits_of(report):
    return {fit["scheme"]: pytest.approx((fit["A"], fit["a"]), rel=1e-9) for fit in report["fits"]}


def test_the_published_fits_are_recovered_with_the_multiplier_that_they_imply(ladder, summary):
    for scheme, fit in PAPER_FITS.items():
        ladder(scheme, fit)
    report = summary()
    assert fits_of(report) == PAPER_FITS
    assert {each["baseline"] for each in report["multipliers"]} == {"prenorm"}
    block, full = ([each for each in report["multipliers"] if each["scheme"] == name] for name in ("block", "full"))
    # At C = 5.6: exp((ln(1.891 / 1.870) + 0.001 ln 5.6) / 0.057) = exp(0.012890 / 0.057). The paper says 1.25.
    assert (block[-1]["compute"], block[-1]["multiplier"]) == pytest.approx((5.6, 1.2538), abs=1e-4)
    assert [each["multiplier"] for each in full] == pytest.approx([1.2749] * 3, abs=1e-4)  # (1.891 / 1.865)^(1 / 0.057)
    for each in block:
        matched = 1.891 * (each["multiplier"] * each["compute"]) ** -0.057
        assert matched == pytest.approx(1.870 * each["compute"] ** -0.058)
    assert [each["extrapolated"] for each in block] == [False, False, True]


def test_two_block_sizes_on_one_model_are_two_schemes(ladder, summary):
    ladder("block", (3.0, 0.2), block_sizes=(2, 4, 8))
    ladder("block", (2.5, 0.1), block_sizes=(4, 8, 16))
    expected = {"block, residual.block_size=2/4/8": (3.0, 0.2), "block, residual.block_size=4/8/16": (2.5, 0.1)}
    assert fits_of(summary()) == expected


def test_side_trials_and_unfinished_runs_do_not_bend_the_fit(ladder, make_run, summary):
    ladder("prenorm", (3.0, 0.1))
    ladder("full", (2.0, 0.1))
    make_run("longer", "residual.name=prenorm model.layers=8 train.steps=125", loss=1.0, compute=0.9)
    make_run("worse", "residual.name=prenorm model.layers=8 optim.lr=5", loss=7.0, compute=0.7)
    make_run("going", "residual.name=full model.layers=9 run.seed=2", loss=9.0, status=("running", 1))
    report = summary()
    assert fits_of(report) == {"prenorm": (3.0, 0.1), "full": (2.0, 0.1)}
    assert re.search("Not in the fit: .*train.steps=125.*optim.lr=5", "".join(report["notes"]))


def test_no_number_comes_from_too_few_sizes_or_a_rising_baseline(ladder, summary):
    ladder("prenorm", (2.0, -0.01))
    ladder("full", (2.0, 0.1))
    ladder("block", (2.0, 0.1), computes=(1, 2))
    report = summary()
    assert set(fits_of(report)) == {"prenorm", "full"} and report["multipliers"] == []
    assert re.search("No multiplier for full", notes := "".join(report["notes"])) and "sizes to fit block" in notes


def test_a_sweep_over_an_option_of_attnres_has_one_prenorm(make_run, summary):
    for name in ("prenorm", "block"):
        for scale in (1, 2):
            make_run(f"{name}{scale}", f"residual.name={name} residual.logit_scale={scale}")
    labels = [experiment["label"] for experiment in summary()["experiments"]]
    assert labels == ["prenorm", "block, residual.logit_scale=1", "block, residual.logit_scale=2"]


def test_seeds_are_grouped_across_layouts_and_releases(make_run, summary, tmp_path):
    make_run("a", "parallel.pp=1 train.micro_batch=1 diagnostics.every=0", loss=2.0)
    make_run("b", "parallel.pp=2 train.micro_batch=2 diagnostics.every=5 run.seed=1 model.new_key=true", loss=2.2)
    make_run("c", "residual.name=prenorm", loss=2.4)
    make_run("d", "residual.name=prenorm residual.block_size=6 run.seed=1", loss=2.8)
    prenorm, block = summary()["experiments"]
    assert (prenorm["label"], block["label"]) == ("prenorm", "block")
    assert block["val_loss"] == pytest.approx({"mean": 2.1, "std": math.sqrt(0.02), "count": 2})
    expected = {"baseline": 1, "difference": -0.5, "standard_error": 0.1, "pairs": 2}  # from -0.4 and -0.6
    assert {key: block["against_prenorm"][key] for key in expected} == pytest.approx(expected)

    runs = load_runs([tmp_path / "runs", tmp_path / "runs" / "a"])
    comparison = compare(runs)
    styles = styles_of(comparison.experiments)
    assert len(runs) == 4
    curve = loss_curves(styles, "val_loss").axes[0].lines[1]
    np.testing.assert_allclose(curve.get_xydata(), [[5000, 4], [10000, 2.1]])
    np.testing.assert_allclose(gap_curves(comparison, styles).axes[0].lines[0].get_ydata(), [0, -0.5])


def test_the_curves_of_a_ladder_tell_its_sizes_apart(ladder, tmp_path):
    for scheme in ("prenorm", "block"):
        ladder(scheme, PAPER_FITS[scheme])
    styles = styles_of(compare(load_runs([tmp_path / "runs"])).experiments).values()
    assert len({style.label for style in styles}) == len({style.colour for style in styles}) == len(styles) > 4


def test_a_row_of_few_steps_draws_no_spike(make_run):
    means = {1: 9, 50: 3, 98: 2, 100: 7, 102: 7, 150: 2, 200: 2, 201: 7}
    rows = [row(step, 0, **{"train/mean_loss": mean}) for step, mean in means.items()]
    runs = load_runs([make_run("a", "log.every=50", rows=rows, status=("finished", 201))])
    curve = loss_curves(styles_of(compare(runs).experiments), "loss").axes[0].lines[0]
    expected = [[100, 9], [5000, 3], [10200, (48 * 2 + 4 * 7) / 52], [15000, 2], [20100, (50 * 2 + 7) / 51]]
    np.testing.assert_allclose(curve.get_xydata(), expected)


def test_runs_from_other_weights_are_no_seeds_of_each_other(make_run, summary):
    make_run("a", "checkpoint.init_from=first train.compile=true")
    make_run("b", "checkpoint.init_from=first train.compile=false run.seed=1")
    make_run("c", "checkpoint.init_from=second")
    assert sorted(experiment["val_loss"]["count"] for experiment in summary()["experiments"]) == [1, 2]


def test_a_key_that_one_run_lacks_still_splits_the_others(make_run, summary):
    for name, settings in {"old": "", "off": "residual.sigmoid=false", "on": "residual.sigmoid=true"}.items():
        make_run(name, settings)
    labels = [each["label"] for each in summary()["experiments"]]
    assert labels == ["block", "block, residual.sigmoid=false", "block, residual.sigmoid=true"]


def test_a_restart_voids_the_rows_beyond_it(make_run):
    rows = [row(1, 9), row(50, 5), row(60, 4), row(100, 3, val_loss=3), row(50, 6), row(55, None)]
    folder = make_run("a", rows=rows, status=None)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 100, "lo')
    (folder / "diagnostics.jsonl").write_text(lines([diagnostics(50), diagnostics(100)]))
    (run,) = load_runs([folder])
    assert (run.finished, run.step, run.diagnosed_step) == (False, 55, 50)
    np.testing.assert_equal(run.metrics["loss"], {1: 9, 50: 6, 55: math.nan})
    assert "val_loss" not in run.metrics

    stopped, whole = load_runs([make_run("b", status=("stopped", 50)), make_run("c", status=None)])
    assert (stopped.step, stopped.final("val_loss"), whole.finished) == (50, 4, True)


def test_a_diverged_run_is_named_and_gives_no_earlier_loss(make_run, summary):
    make_run("good")
    make_run("bad", "run.seed=1", rows=[row(50, 3, val_loss=3), row(100, None, val_loss=None)])
    report = summary()
    assert report["experiments"][0]["val_loss"] == {"mean": 2.0, "std": None, "count": 1}
    assert re.search("not finite.*: bad", report["notes"][0])


def test_validation_and_training_loss_are_never_compared(make_run, summary):
    make_run("validated", "residual.name=prenorm", loss=2.0)
    make_run("not", rows=[row(90, 9), row(96, 2.0), row(98, None), row(100, 2.2)])
    report = summary()
    assert report["metric"] == "loss" and report["notes"][0].endswith("no validation loss: not.")
    assert report["experiments"][1]["against_prenorm"]["difference"] == pytest.approx(2.1 - 2.5)


def test_depth_figures_put_each_read_in_its_place():
    figures = depth_figures(diagnostics(7))
    attention, mlp = (axes.images[0].get_array().filled(-1) for axes in figures["depth_weights"].axes[:2])
    assert attention.tolist() == [[1, -1, -1], [0.2, 0.8, -1], [0.5, 0.25, 0.25]]
    assert mlp.tolist() == [[0.1, 0.9, -1], [0.3, 0.3, 0.4]]
    assert figures["mixing"].axes[0].images[0].get_array()[3, 1] == 3.1
    np.testing.assert_equal(figures["profiles"].axes[4].lines[0].get_ydata(), [math.nan, 4])

    sparse = depth_figures({"step": 7, "output_rms": [None] * 2, "mixing": [[None], [-2, 1], [0] * 3], "entropy": None})
    assert list(sparse) == ["profiles", "mixing"]
    assert sparse["mixing"].axes[0].images[0].get_clim() == (-2, 2)
    assert all(as_png(figure).startswith(b"\x89PNG") for figure in sparse.values())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_keeps_names_as_text_and_needs_no_torch(ladder, make_run, tmp_path):
    name, out = "_实验 <script>$\\x{$ & co", tmp_path / "new" / "report"
    ladder("prenorm", PAPER_FITS["prenorm"])
    ladder("full", PAPER_FITS["full"])
    odd = make_run(name, "data.paths=数据$\\x{$<i>", rows=[{"step": 1, "tokens": 9, "loss": 5}], status=("failed", 1))
    (odd / "diagnostics.jsonl").write_text(lines([diagnostics(1)]))
    make_run("other", "data.paths=b", rows=[], status=("running", 0))
    script = "import sys; from attnres_train.commands.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "report", tmp_path / "runs", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr

    page, figures = Page(out / "index.html"), json.loads((out / "report.json").read_text())["figures"]
    assert not page.tags & {"script", "i", "link"}
    assert {name, "1.27\N{MULTIPLICATION SIGN}", "extrapolation"} <= set(page.texts)
    assert f"No flops in metrics.jsonl, so left out of that plot: {name}." in page.texts
    assert {"scaling.png", "validation_loss.png", "depth_weights_size1.png"} <= set(figures)
    embedded = [base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in page.sources]
    assert embedded == [(out / figure).read_bytes() for figure in figures]


def test_a_report_replaces_its_own_files_and_no_others(make_run, tmp_path, capsys):
    folder, out = make_run("a", rows=[{"step": 1, "tokens": 9, "loss": 5}], status=None), tmp_path / "out"
    out.mkdir()
    for name in ("index.html", "mine.png", "scaling.png"):
        (out / name).write_text("earlier")
    assert main(["report", str(folder), "--out", str(out)]) == 2
    assert "index.html is not from an earlier report" in capsys.readouterr().err
    assert [path.read_text() for path in out.iterdir()] == ["earlier"] * 3

    (out / "report.json").write_text('{"format_version": 1, "experiments": [], "figures": ["scaling.png"]}')
    assert main(["report", str(folder), "--out", str(out)]) == 0
    assert {path.name for path in out.iterdir()} == {"index.html", "report.json", "training_loss.png", "mine.png"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", None, "Cannot read"),
        ("config.yaml", "a: [", "is not YAML"),
        ("config.yaml", "- 1", "has no residual.name"),
        ("status.json", "{", "is damaged"),
        ("metrics.jsonl", None, "is missing or empty"),
        ("metrics.jsonl", '{"step": 1, "loss": 1}\n{"st\n{"step": 3}\n', "Line 2"),
        ("metrics.jsonl", '{"step": 1, "loss": "1,5"}\n', "loss='1,5' at step 1"),
        ("diagnostics.jsonl", '{"step": 1, "mixing": [1, 2]}\n', "lists of numbers"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(make_run, tmp_path, capsys, name, text, message):
    path = make_run("a") / name
    path.unlink() if text is None else path.write_text(text)
    assert main(["report", str(path.parent), "--out", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert str(path) in error and message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("run", "out", "message"),
    [
        ("typo", "out", "typo is not a folder"),
        ("empty", "out", "holds no run"),
        ("runs", "runs/a/config.yaml", "--out"),
    ],
)
def test_a_bad_path_is_refused(make_run, tmp_path, capsys, run, out, message):
    make_run("a")
    (tmp_path / "empty").mkdir()
    assert main(["report", str(tmp_path / run), "--out", str(tmp_path / out)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_run_from_other_weights_goes_on_where_they_ended(make_run, is_recorded):
    parent = make_run("parent")
    child = make_run("child", f"checkpoint.init_from={parent}", loss=1.0)
    if is_recorded:
        (child / "origin.json").write_text(json.dumps({"tokens": 10_000, "flops": PFLOPS_DAY, "seconds": 50}))
        shutil.rmtree(parent)
    (run,) = load_runs([child])
    assert [run.final(name) for name in ("tokens", "flops", "seconds")] == [20_000, 2 * PFLOPS_DAY, 100]


def test_a_fork_has_what_its_trunk_inherited(make_run):
    fork = make_run("fork", "checkpoint.fork_from=trunk")
    (fork / "origin.json").write_text(json.dumps({"tokens": 10_000, "flops": PFLOPS_DAY, "seconds": 50}))
    assert load_runs([fork])[0].final("tokens") == 20_000


def test_a_run_from_unknown_weights_has_no_place_among_runs_from_scratch(make_run, summary):
    make_run("scratch", "checkpoint.init_from=null")
    make_run("continued", "checkpoint.init_from=gone")
    report = summary()
    assert sorted(each["tokens"] is None for each in report["experiments"]) == [False, True]
    assert any("no place in the plots and fits: continued" in note for note in report["notes"])


def test_validation_losses_on_different_data_are_not_compared(make_run, summary):
    def rows(*sets):
        return [row(step, 2, val_loss=3 - step / 100, val_set=own) for step, own in zip((50, 100), sets, strict=True)]

    make_run("a", "residual.name=prenorm", rows=rows(7, 7))
    make_run("b", "residual.name=full", rows=rows(5, 7))
    make_run("c", rows=rows(7, 8))
    report = summary()
    assert {each["runs"][0]["name"]: bool(each["against_prenorm"]) for each in report["experiments"]} == {
        "a": False,
        "b": True,
        "c": False,
    }
    notes = " ".join(report["notes"])
    assert "c was validated on other data, so" in notes and "b was validated on other data before step 100" in notes


def test_a_sweep_gives_each_arms_best_value_and_flags_what_is_unsure(make_run, summary, tmp_path):
    for scheme, losses in {"block": (2.2, 2.0, 2.1), "prenorm": (2.3, 2.2, 2.05)}.items():
        for lr, loss in zip((0.1, 0.2, 0.4), losses, strict=True):
            for seed in range(1 + (scheme == "block")):
                make_run(f"{scheme}-{lr}-{seed}", f"residual.name={scheme} optim.lr={lr} run.seed={seed}", loss)
    (sweep,) = summary()["sweeps"]
    found = {arm["best"]["value"]: (arm["best"]["loss"]["mean"], arm["flags"]) for arm in sweep["arms"]}
    assert (sweep["key"], found) == ("optim.lr", {0.2: (2.0, []), 0.4: (2.05, ["one seed", "at the edge of the grid"])})

    others = {"grad_norm": 1, "expert_load_max": 2, "data/loss/<web>": 3, "eval/mine/acc": 0.5}
    make_run("explained", "optim.lr=0.8", rows=[row(step, 3, val_loss=3, **others) for step in (50, 100)])
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    pictures = {path.stem for path in (tmp_path / "out").rglob("*.png")}
    assert {"sweep_1", "loss_by_source", "gradient_norm", "expert_load", "task_scores"} <= pictures
    assert "at the edge of the grid" in (tmp_path / "out" / "index.html").read_text()


def test_a_diverged_value_belongs_to_the_grid_and_other_samples_are_flagged(make_run, summary):
    for batch, loss in [(2, 2.2), (4, 2.0)]:
        make_run(str(batch), f"train.global_batch={batch}", loss)
    failed = make_run("8", "train.global_batch=8", rows=[row(50, 9, skipped_steps=6)])
    (failed / "status.json").write_text(json.dumps({"state": "failed", "step": 50}))
    report = summary()
    assert report["sweeps"][0]["arms"][0]["flags"] == ["one seed", "other validation samples"]
    assert any("eval.tokens" in note for note in report["notes"])
