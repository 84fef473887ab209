"""Uses exported folders as someone would who has transformers, and cannot import this project.

`python outsider.py ROOT` reads ROOT/*/export and the tokens in ROOT/tokens.pt, and writes ROOT/seen.pt.
"""

import json
import sys
from pathlib import Path

import torch

sys.modules.update(dict.fromkeys(["attnres_train", "attnres_parallel", "megatron", "fla", "triton"]))

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, KimiLinearForCausalLM  # noqa: E402

TEXTS = ["one", " two <|endoftext|> </s> . n't", "\x00\r\n\t\x7f\xa0\xad é 深度 🙂", "".join(map(chr, range(0x800)))]
PROMPT_LENGTHS, NEW_TOKENS = (9, 1, 5), 4


def refusal(load, *args, **kwargs):
    try:
        load(*args, **kwargs)
    except Exception as error:
        return str(error)
    return None


def left_padded_generation(model, tokens):
    """The logits of each step, from the cache and from a plain pass over each row alone."""
    width = max(PROMPT_LENGTHS)
    mask = torch.arange(width) >= width - torch.tensor(PROMPT_LENGTHS).unsqueeze(1)
    made = model.generate(
        tokens[: len(mask), :width],  # what lies under the mask is arbitrary
        attention_mask=mask.long(),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = [row[None, width - length : -1] for row, length in zip(made.sequences, PROMPT_LENGTHS, strict=True)]
    alone = torch.cat([model(row, use_cache=False).logits[:, -NEW_TOKENS:] for row in rows])
    return torch.stack(made.logits, dim=1), alone, made.sequences[:, width:]


def use(folder, tokens):
    has_code = "auto_map" in json.loads((folder / "config.json").read_text())
    model, loading = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=has_code, output_loading_info=True)
    first = model(tokens[:, :7], use_cache=True)
    return model, {
        "class": type(model).__name__,
        "complaints": [name for names in loading.values() for name in names],
        "logits": model(tokens).logits,
        "in_two_parts": torch.cat([first.logits, model(tokens[:, 7:], cache=first.cache).logits], dim=1),
        "generation": left_padded_generation(model, tokens),
        "refusals": refusals(folder),
        "packed": packed(model, tokens) if has_code else None,
    }


def packed(model, tokens):
    """Two samples in one row, and each of them alone."""
    positions = torch.cat([torch.arange(7), torch.arange(tokens.shape[1] - 7)]).expand(len(tokens), -1)
    alone = torch.cat([model(part).logits for part in (tokens[:, :7], tokens[:, 7:])], dim=1)
    return model(tokens, position_ids=positions).logits, alone


def refusals(folder):
    """Of every way to load the folder that avoids its own code."""
    return [
        refusal(AutoModelForCausalLM.from_pretrained, folder),
        refusal(AutoModelForCausalLM.from_pretrained, folder, trust_remote_code=False, attn_implementation="eager"),
        refusal(KimiLinearForCausalLM.from_pretrained, folder),
        refusal(KimiLinearForCausalLM.from_pretrained, folder, trust_remote_code=True, ignore_mismatched_sizes=True),
    ]


@torch.no_grad()
def main(root):
    tokens, seen, models = torch.load(root / "tokens.pt"), {}, {}
    for folder in sorted(root.glob("*/export")):
        models[folder.parent.name], seen[folder.parent.name] = use(folder, tokens)

    models["kimi_prenorm"].save_pretrained(root / "saved", max_shard_size="100KB")
    models["kimi_prenorm"].save_pretrained(root / "saved_fused", save_original_format=False)
    models["kimi_block"].save_pretrained(root / "saved_block")
    seen["saved_block"] = use(root / "saved_block", tokens)[1]
    block = root / "kimi_block" / "export"
    config = AutoConfig.from_pretrained(block, trust_remote_code=True)
    prenorm = root / "kimi_prenorm" / "export"
    deeper = type(config).from_pretrained(prenorm)
    deeper.attn_res_block_size = 1
    seen["mixed_up"] = [
        refusal(KimiLinearForCausalLM.from_pretrained, block, config=config),
        refusal(AutoModelForCausalLM.from_pretrained, block, trust_remote_code=True, attn_res_block_size=None),
        refusal(type(models["kimi_block"]).from_pretrained, prenorm, config=deeper),
    ]
    narrow = AutoModelForCausalLM.from_pretrained(root / "bfloat16", trust_remote_code=True)
    seen["bfloat16"] = {name: tensor.dtype for name, tensor in narrow.state_dict().items()}
    seen["bfloat16_generation"] = left_padded_generation(narrow, tokens)

    for name, folder in {"bytes": block, "merges": root / "merges"}.items():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        ids = tokenizer(TEXTS)["input_ids"]
        seen[name] = TEXTS, ids, tokenizer.eos_token_id, tokenizer.batch_decode(ids)
    torch.save(seen, root / "seen.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
