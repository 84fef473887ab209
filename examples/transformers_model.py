"""Adds Block AttnRes to a model of transformers, trains it briefly with `Trainer`, saves it and loads it again.

python examples/transformers_model.py HuggingFaceTB/SmolLM2-135M models/smol-attnres
"""

import sys
import textwrap
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from attnres_train import add_attnres, parameter_groups

source, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source)
model = add_attnres(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), block_size=4)

ids = torch.tensor(tokenizer(Path(textwrap.__file__).read_text()).input_ids)
samples = [{"input_ids": window, "labels": window} for window in ids.unfold(0, 64, 64)]
optimizer = torch.optim.AdamW(parameter_groups(model, query_lr=3e-5), lr=3e-5)
arguments = TrainingArguments(
    out, max_steps=4, per_device_train_batch_size=2, gradient_checkpointing=True, logging_steps=1, save_strategy="no"
)
Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer, None)).train()
model.save_pretrained(out)
tokenizer.save_pretrained(out)

loaded = AutoModelForCausalLM.from_pretrained(out)  # in a program without our import: trust_remote_code=True
prompt = tokenizer("def wrap(", return_tensors="pt")
print(tokenizer.decode(loaded.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
