"""What is particular to `swa`. The tests of the model, of inference and of export have it among their cases."""

import json

import pytest
import torch

import reference
from attnres_train.commands.main import main
from attnres_train.inference.decoder import Decoder
from attnres_train.inference.launch import join_ranks
from attnres_train.inference.model import Model
from attnres_train.kernels.documents import Documents
from attnres_train.model.attention.swa import module
from ranks import run_command, run_ranks
from small import SMALL, small_config

SWA = "model.attention=[swa] model.swa.window=5"


@pytest.mark.parametrize("window", [2, 7, 100])
@pytest.mark.parametrize("first_query", [0, 13])
def test_bands_of_queries_give_the_masked_softmax(window, first_query, monkeypatch):
    monkeypatch.setattr(module, "QUERIES", 4)
    q, k, v = torch.randn(3, 30, 2, 2, 8, generator=torch.Generator().manual_seed(0))
    documents = Documents.starting_at(torch.arange(60).view(2, 30) % 17 == 0, q.device)
    found = module.attend_window(q[first_query:], k, v, window, documents)
    heads = (tensor.double().transpose(0, 1).unbind(2) for tensor in (q, k, v))
    expected = reference.softmax_heads(*heads, documents.numbers, [], window)[:, first_query:]
    assert torch.allclose(found.flatten(2).transpose(0, 1).double(), expected, atol=1e-5)


def test_ranks_that_share_its_heads_equal_one_process():
    keys = f"{SMALL} {SWA} model.heads=2 model.layers=2 parallel.tp=2 parallel.cp=2 data.separate_documents=true"
    outcome = run_command(4, "verify", *keys.split(), "model.qk_norm=false", "optim.qk_clip=0.5")[0]
    assert outcome.code == 0, outcome.stderr


def cache_slots(config):
    with join_ranks(config, 1) as groups:
        return Decoder(Model(config, groups), [[1] * 900]).caches[0].slots.shape[2]


def test_the_kv_cache_holds_one_window():
    assert run_ranks(1, cache_slots, small_config(SWA)) == [5]


def test_plan_counts_only_the_keys_in_the_window(capsys):
    def flops(keys):
        assert main(["plan", "--world", "1", "--json", *SMALL.split(), *keys.split()]) == 0
        return json.loads(capsys.readouterr().out)["flops_per_token"]

    # Of 16 positions a query sees 8 on average, or 2 x (1 - 2 / 32) within the window. Layers x passes x products.
    unseen = 3 * 3 * 2 * 2 * 40 * (8 - 1.875)
    assert flops(f"{SWA} model.swa.window=2") == flops("") - unseen
    assert flops(f"{SWA} model.swa.window=16") == flops("")
