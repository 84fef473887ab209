"""The model and the optimizers in float64, straight from their equations. It shares no code with the product.

Tensors are [sequences, positions, hidden], and weights are looked up by global name.
"""

import math

import torch


def rms_norm(x, gain, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain


def swiglu(x, w, name):
    gate = x @ w[f"{name}.gate"].T
    return (gate * gate.sigmoid() * (x @ w[f"{name}.up"].T)) @ w[f"{name}.down"].T


def rotate(x, base):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1]).double()[:, None] * base ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention(x, w, name, model):
    q, k, v = ((x @ w[f"{name}.{part}"].T).split(model.head_dim, -1) for part in "qkv")
    future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
    heads = []
    for head, query in enumerate(q):
        key, value = (part[head // (model.heads // model.kv_heads)] for part in (k, v))
        if model.qk_norm:
            query = rms_norm(query, w[f"{name}.q_norm"], model.norm_eps)
            key = rms_norm(key, w[f"{name}.k_norm"], model.norm_eps)
        scores = rotate(query, model.rope_base) @ rotate(key, model.rope_base).mT / math.sqrt(model.head_dim)
        heads.append(scores.masked_fill(future, -math.inf).softmax(-1) @ value)
    return torch.cat(heads, -1) @ w[f"{name}.out"].T


def mixture(x, w, name, moe):
    """DeepSeek-V3's equations 12 to 20. Returns the output, the balance loss and each expert's count."""

    def top_k_mask(values):
        return values >= values.sort(descending=True).values[..., moe.top_k - 1, None]

    scores = (x @ w[f"{name}.router"].T).sigmoid()
    chosen = top_k_mask(scores + w[f"{name}.router_bias"])
    gates = moe.route_scale * scores * chosen / (scores * chosen).sum(-1, keepdim=True)
    output = sum(gates[..., e, None] * swiglu(x, w, f"{name}.experts.{e}") for e in range(moe.experts))
    if moe.shared_experts:
        output = output + swiglu(x, w, f"{name}.shared")
    frequency = top_k_mask(scores).double().mean(1) * moe.experts / moe.top_k
    probability = (scores / scores.sum(-1, keepdim=True)).mean(1)
    return output, (frequency * probability).sum(-1).mean(), chosen.sum((0, 1))


def read(embedding, outputs, w, name, config):
    """The input of the sublayer that follows `outputs`, after its pre-norm."""
    eps = config.model.norm_eps
    if config.residual.name == "prenorm":
        return rms_norm(embedding + sum(outputs), w[f"{name}.norm"], eps)
    size = 1 if config.residual.name == "full" else config.residual.block_size
    sources = torch.stack([embedding, *(sum(outputs[i : i + size]) for i in range(0, len(outputs), size))])
    weights = (rms_norm(sources, w[f"{name}.depth_key_norm"], eps) @ w[f"{name}.depth_query"]).softmax(0)
    return rms_norm((weights.unsqueeze(-1) * sources).sum(0), w[f"{name}.norm"], eps)


def forward(w, tokens, config):
    """The logits, the balance loss before its weight, and the counts of each router."""
    model, embedding = config.model, w["embedding"][tokens]
    outputs, imbalance, counts = [], 0, {}
    for layer in range(model.layers):
        name = f"layers.{layer}.attention"
        outputs.append(attention(read(embedding, outputs, w, name, config), w, name, model))
        name = f"layers.{layer}.mlp"
        x = read(embedding, outputs, w, name, config)
        if model.moe.experts and layer >= model.moe.dense_layers:
            output, loss, counts[f"{name}.router"] = mixture(x, w, name, model.moe)
            imbalance = imbalance + loss
        else:
            output = swiglu(x, w, name)
        outputs.append(output)
    head = w["embedding" if model.tie_embeddings else "head"]
    return read(embedding, outputs, w, "output", config) @ head.T, imbalance, counts


def weights_in(state):
    kinds = ("weight", "buffer")
    return {name.partition("/")[2]: tensor.double() for name, tensor in state.items() if name.startswith(kinds)}


def loss_and_gradients(state, batch, config):
    w = weights_in(state)
    trained = {name: tensor.requires_grad_() for name, tensor in w.items() if not name.endswith("router_bias")}
    logits, imbalance, _ = forward(w, batch.tokens, config)
    scored = batch.labels >= 0
    loss = -logits.log_softmax(-1)[scored].gather(1, batch.labels[scored, None]).sum() / max(1, scored.sum())
    gradients = torch.autograd.grad(loss + config.model.moe.balance_weight * imbalance, list(trained.values()))
    return loss.item(), dict(zip(trained, gradients, strict=True))


def newton_schulz(matrix):
    """The iteration is a polynomial in the singular values, so it is applied to them directly."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def updates(state, gradients, optim, lr, number):
    """What update `number`, from 1, adds to each weight: clip, then momentum, then orthogonalise."""
    norm = torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
    changes = {}
    for name, gradient in gradients.items():
        gradient, weight = gradient.double() * min(1, optim.clip_norm / norm), state[f"weight/{name}"].double()
        if optim.name == "muon" and weight.dim() == 2 and not name.endswith(("embedding", "head", "router")):
            momentum = optim.momentum * state[f"muon_momentum/{name}"].double() + gradient
            direction = newton_schulz(gradient + optim.momentum * momentum) * 0.2 * math.sqrt(max(weight.shape))
        else:
            mean = optim.beta1 * state[f"adam_mean/{name}"].double() + (1 - optim.beta1) * gradient
            square = optim.beta2 * state[f"adam_square/{name}"].double() + (1 - optim.beta2) * gradient**2
            direction = mean / (1 - optim.beta1**number) / ((square / (1 - optim.beta2**number)).sqrt() + optim.eps)
        changes[name] = -lr * (direction + (optim.weight_decay * weight if weight.dim() == 2 else 0))
    return changes
