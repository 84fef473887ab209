"""A secret from the environment reaches the user's class, and no file, log or service."""

import os
import sys
from functools import partial

import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train import Callback
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.config import targets
from attnres_train.config.secrets import concealing_errors
from attnres_train.config.typed import as_plain
from attnres_train.loading import load_config
from attnres_train.monitor.run_folder import RunFolder
from attnres_train.schema.config import to_yaml
from attnres_train.training.resume.checks import changed_keys, without_stored_secrets
from ranks import run_command

SECRET = "xoxb-4711-hush"
NOTIFY = "callbacks.notify._target_=test_secrets.Notify"


class Notify(Callback):
    def __init__(self, token, fail_at=0):
        self.token, self.fail_at = token, fail_at

    def after_step(self, trainer):
        trainer.log({"has_token": self.token == os.environ["CHAT_HOOK"]})
        if trainer.step == self.fail_at:
            raise ConnectionError(f"refused: /hooks/{self.token}")

    def state_dict(self):
        return {"last": f"/hooks/{self.token}", "calls": {self.token: 1}}

    def load_state_dict(self, state):
        assert state == self.state_dict()


@pytest.mark.parametrize(
    ("value", "given"),
    [
        ("${oc.env:CHAT_HOOK}", SECRET),
        ("Bearer ${oc.env:CHAT_HOOK} for ${residual.name}", f"Bearer {SECRET} for block"),
        ("${oc.env:CHAT_HOOK,none}", SECRET),
        ("${oc.decode:${oc.env:CHAT_HOOK}}", SECRET),
        ("\n        - a: ${oc.env:CHAT_HOOK}", [{"a": SECRET}]),
        ("${.other}\n    other: ${oc.env:CHAT_HOOK}", SECRET),
        ("${oc.env:UNSET_HOOK,${oc.env:CHAT_HOOK}}", SECRET),
        ("${oc.env:CHAT_HOOK,${oc.env:UNSET_HOOK,none}}", SECRET),
        ("${oc.env:UNSET_HOOK,${oc.env:UNSET_TOO,none}}", "none"),
        ("${oc.env:UNSET_HOOK,none}", "none"),
        ("${oc.env:UNSET_HOOK,null}", None),
        ("\\${no.reference}", "${no.reference}"),
    ],
)
def test_a_reference_stays_in_the_configuration_and_the_class_gets_its_value(
    tmp_path, monkeypatch, capsys, value, given
):
    monkeypatch.setenv("CHAT_HOOK", SECRET)
    path = tmp_path / "a.yaml"
    path.write_text(f"callbacks:\n  notify:\n    _target_: a.B\n    token: {value}")
    config = load_config(name=str(path))
    assert targets.split(config.callbacks["notify"])[1]["token"] == given
    assert main(["train", "-cn", str(path), "--cfg", "job"]) == 0
    assert SECRET not in capsys.readouterr().out + repr(config)
    path.write_text(to_yaml(config))
    assert load_config(name=str(path)) == config


@pytest.mark.parametrize(
    "words",
    [
        "optim._target_=a.B optim.token=${oc.env:MY_TOKEN}",
        "optim._target_=a.B stages.a.first_step=2 stages.a.optim.arguments.token=${oc.env:MY_TOKEN}",
        "wandb.notes=${oc.env:MY_TOKEN}",
        f"wandb.notes={SECRET}",
        f"{NOTIFY} callbacks.notify.token={SECRET}",  # as a shell expands $MY_TOKEN
    ],
)
def test_other_places_keep_a_secret_too(monkeypatch, words):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    text = to_yaml(load_config(words.split()))
    assert SECRET not in text and "${oc.env:MY_TOKEN}" in text


@pytest.mark.parametrize(
    "word",
    [
        "run.dir=runs/${oc.env:MY_TOKEN}",
        "checkpoint.dir=sftp://me:${oc.env:WORD}@localhost/run",
        f"checkpoint.dir=sftp://me:{SECRET}@localhost/run",
        "train.steps=${oc.env:MY_TOKEN}",
        "optim.tokn=${oc.env:WORD}",
        f"calbacks.a.token={SECRET}",
    ],
)
def test_a_key_that_a_run_must_store_refuses_a_secret_without_showing_it(monkeypatch, word):
    monkeypatch.setenv("WORD" if "WORD" in word else "MY_TOKEN", SECRET)
    with pytest.raises(InputError) as refusal:
        load_config([word])
    assert SECRET not in str(refusal.value)


def test_paths_and_numbers_from_the_environment_are_stored_as_values(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    monkeypatch.setenv("MAX_TOKENS", "4096")
    config = load_config(["run.dir=${oc.env:SCRATCH}/run", "train.tokens='${oc.decode:${oc.env:MAX_TOKENS}}'"])
    assert (config.run.dir, config.train.tokens) == ("/scratch/me/run", 4096)


def with_secret(secret):
    os.environ.update(CHAT_HOOK=secret)
    sys.argv = ["attnres", f"--typed={secret}"]


def test_a_run_with_a_secret_fails_and_resumes_under_a_new_one_and_leaves_neither(train_words, tmp_path):
    keys = f"{NOTIFY} callbacks.notify.token=${{oc.env:CHAT_HOOK}} model.layers=1 diagnostics.every=0"
    printed = ""
    for secret, more, code in [(SECRET, "callbacks.notify.fail_at=2 wandb.mode=offline", 1), (f"new-{SECRET}", "", 0)]:
        (outcome,) = run_command(1, *train_words(f"{keys} {more}"), before=partial(with_secret, secret))
        assert outcome.code == code, outcome
        printed += outcome.stdout + outcome.stderr
        files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
        assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert any(path.suffix == ".wandb" for path in files)
    assert "refused: /hooks/${oc.env:CHAT_HOOK}" in printed and "after step 2" in printed and SECRET not in printed
    assert '"has_token": 0' not in (tmp_path / "run" / "metrics.jsonl").read_text()


def test_a_crash_shows_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    with pytest.raises(ValueError, match="MY_TOKEN") as crash, concealing_errors():
        try:
            os.stat(SECRET)  # noqa: PTH116
        except OSError as error:
            raise ValueError(SECRET) from error
    assert SECRET not in f"{crash.value} {crash.value.__cause__}"


def test_a_secret_that_release_0_2_has_stored_is_no_change_and_goes_no_further(monkeypatch):
    monkeypatch.setenv("CHAT_HOOK", "renewed")
    old, new = (load_config(["optim._target_=a.B", f"optim.token={each}"]) for each in (SECRET, "${oc.env:CHAT_HOOK}"))
    manifest = without_stored_secrets(Manifest(Progress(), as_plain(old), [], []), new)
    assert not changed_keys(manifest, new) and SECRET not in repr(manifest)


def test_the_copy_of_an_earlier_configuration_has_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    (tmp_path / "config.yaml").write_text(f"token: {SECRET}")
    RunFolder(tmp_path, "{}", step=1)
    assert (tmp_path / "config.before.yaml").read_text() == "token: ${oc.env:MY_TOKEN}"
