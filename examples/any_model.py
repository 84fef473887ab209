"""A small GPT with Block AttnRes in plain PyTorch, trained on the bytes of a text file.

python examples/any_model.py [TEXT_FILE]
"""

import sys
import textwrap
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from attnres_train import AttnRes, Stream, parameter_groups

HIDDEN, LAYERS, POSITIONS = 64, 4, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.out = nn.Linear(HIDDEN, HIDDEN)
        self.mlp_norm = nn.RMSNorm(HIDDEN)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))

    def forward(self, stream: Stream) -> Stream:
        q, k, v = self.qkv(stream.read(self.attention_norm)).chunk(3, dim=-1)
        stream.write(self.out(scaled_dot_product_attention(q, k, v, is_causal=True)))
        stream.write(self.mlp(stream.read(self.mlp_norm)))  # in place of x = x + mlp(norm(x))
        return stream


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(256, HIDDEN)
        self.positions = nn.Parameter(torch.zeros(POSITIONS, HIDDEN))
        self.depth = AttnRes(HIDDEN, sublayers=2 * LAYERS, block_size=2)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.final_norm = nn.RMSNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        stream = self.depth.start(self.words(tokens) + self.positions)
        for layer in self.layers:
            stream = layer(stream)
        return self.head(stream.read(self.final_norm))


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    text = Path(sys.argv[1] if len(sys.argv) > 1 else textwrap.__file__).read_bytes()
    windows = torch.tensor(list(text), device=device).unfold(0, POSITIONS + 1, 1)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(parameter_groups(model, lr=3e-3))
    for step in range(1, 21):
        batch = windows[torch.randint(len(windows), (8,))]
        loss = cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
