import os

import torch

if not torch.cuda.is_available():
    # Triton reads this when it is first imported, and megatron-core imports it.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)
