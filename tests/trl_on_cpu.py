"""`torchrun trl_on_cpu.py EXPORT OUT` tunes an export with each of TRL's trainers.

The settings are TRL's defaults, but for the device, the number of steps and the length of GRPO's completions.
"""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset

folder, out = sys.argv[1], Path(sys.argv[2])
PROMPTS = [f"{n} + {n} =" for n in range(32)]
PAIRS = {"prompt": PROMPTS, "chosen": [f" {2 * n}" for n in range(32)], "rejected": [" no idea"] * 32}


def rewards(completions, **unused):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def tune(name, trainer_class, config_class, columns, settings=(), **arguments):
    config = config_class(str(out / name), use_cpu=True, max_steps=2, trust_remote_code=True, **dict(settings))
    trainer = trainer_class(model=folder, args=config, train_dataset=Dataset.from_dict(columns), **arguments)
    trainer.train()
    trainer.save_model()
    sums = [weight.double().sum().item() for weight in trainer.model.parameters()]
    (out / f"{name}-{config.process_index}.json").write_text(json.dumps({"world": config.world_size, "sums": sums}))
    return trainer


sft = tune("sft", trl.SFTTrainer, trl.SFTConfig, {"text": PROMPTS})
assert sft.train_dataset[0]["input_ids"] == [*b"0 + 0 =", 256]
tune("dpo", trl.DPOTrainer, trl.DPOConfig, PAIRS)
tune("grpo", trl.GRPOTrainer, trl.GRPOConfig, {"prompt": PROMPTS}, {"max_completion_length": 4}, reward_funcs=rewards)
tune("reward", trl.RewardTrainer, trl.RewardConfig, PAIRS)
