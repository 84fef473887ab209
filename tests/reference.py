"""The model and the optimizers in float64, straight from their equations. It shares no code with the product.

Tensors are [sequences, positions, hidden], and weights are looked up by global name.
"""

import math
from types import SimpleNamespace

import torch


def rms_norm(x, gain, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain


def feed_forward(x, w, name, model):
    gate, up = x @ w[f"{name}.gate"].T, x @ w[f"{name}.up"].T
    if model.activation == "swiglu":
        return (gate * gate.sigmoid() * up) @ w[f"{name}.down"].T
    first, second = model.situ_beta, model.situ_linear_beta
    linear = second * torch.tanh(up / second) if second else up
    return (first * torch.tanh(gate / first) * gate.sigmoid() * linear) @ w[f"{name}.down"].T


def rotate(x, base):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1]).double()[:, None] * base ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def softmax_heads(queries, keys, values, documents, logits, window=10**9):
    """`logits` collects each head's largest."""
    visible = (documents[:, :, None] == documents[:, None, :]).tril().triu(1 - window)
    heads = []
    for query, key, value in zip(queries, keys, values, strict=True):
        scores = (query @ key.mT / math.sqrt(query.shape[-1])).masked_fill(~visible, -math.inf)
        logits.append(scores.max().item())
        heads.append(scores.softmax(-1) @ value)
    return torch.cat(heads, -1)


def gqa(x, w, name, model, documents, logits, window=10**9):
    q, k, v = ((x @ w[f"{name}.{part}"].T).split(model.head_dim, -1) for part in "qkv")
    if model.qk_norm:
        q = [rms_norm(head, w[f"{name}.q_norm"], model.norm_eps) for head in q]
        k = [rms_norm(head, w[f"{name}.k_norm"], model.norm_eps) for head in k]
    q, k = ([rotate(head, model.rope_base) for head in part] for part in (q, k))
    k, v = ([part[head * len(part) // len(q)] for head in range(len(q))] for part in (k, v))
    return softmax_heads(q, k, v, documents, logits, window)


def swa(x, w, name, model, documents, logits):
    return gqa(x, w, name, model, documents, logits, model.swa.window)


def mla(x, w, name, model, documents, logits):
    width = model.head_dim
    turn = (lambda part: rotate(part, model.rope_base)) if model.mla.rope else (lambda part: part)
    latent, shared = rms_norm(x @ w[f"{name}.kv_down"].T, w[f"{name}.kv_norm"], 1e-6), x @ w[f"{name}.k_shared"].T
    asking = rms_norm(x @ w[f"{name}.q_down"].T, w[f"{name}.q_norm"], 1e-6) if model.mla.q_rank else x
    q = (asking @ w[f"{name}.q"].T).chunk(model.heads, -1)
    q = [torch.cat([head[..., :width], turn(head[..., width:])], -1) for head in q]
    k = [torch.cat([head, turn(shared)], -1) for head in (latent @ w[f"{name}.k_up"].T).split(width, -1)]
    mixed = softmax_heads(q, k, (latent @ w[f"{name}.v_up"].T).split(width, -1), documents, logits)
    return (x @ w[f"{name}.gate"].T).sigmoid() * mixed if model.mla.output_gate else mixed


def convolve(x, weight, documents):
    taps, outputs = weight.shape[1], []
    for t in range(x.shape[1]):
        past = range(max(0, t - taps + 1), t + 1)
        outputs.append(
            sum(x[:, s] * weight[:, s - t - 1] * (documents[:, s] == documents[:, t])[:, None] for s in past)
        )
    total = torch.stack(outputs, 1)
    return total * total.sigmoid()


def delta_rule(q, k, v, log_decay, beta, documents):
    """Token by token: S = (I - beta k k^T) diag(alpha) S + beta k v^T. Inputs are [B, S, heads, width]."""
    q, k = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
    width, outputs = q.shape[-1], []
    state = q.new_zeros(len(q), q.shape[2], width, width)
    for t in range(q.shape[1]):
        state = state * (documents[:, t] == documents[:, t - 1])[:, None, None, None]
        key, rate = k[:, t, :, :, None], beta[:, t, :, None, None]
        state = (torch.eye(width) - rate * key @ key.mT) @ (log_decay[:, t, :, :, None].exp() * state)
        state = state + rate * key @ v[:, t, :, None, :]
        outputs.append((q[:, t, :, None, :] @ state).squeeze(2) / math.sqrt(width))
    return torch.stack(outputs, 1)


def kda(x, w, name, model, documents, _):
    def heads(tensor):
        return tensor.unflatten(-1, (model.heads, -1))

    q, k, v = (heads(convolve(x @ w[f"{name}.{p}"].T, w[f"{name}.{p}_conv"], documents)) for p in "qkv")
    gate = x @ (w[f"{name}.gate"] if model.kda.full_rank_gate else w[f"{name}.gate_up"] @ w[f"{name}.gate_down"]).T
    z = heads(x @ w[f"{name}.decay_down"].T @ w[f"{name}.decay_up"].T + w[f"{name}.decay_bias"])
    rate, bound = w[f"{name}.decay_log_rate"].exp()[:, None], model.kda.decay_lower_bound
    log_decay = bound * (rate * z).sigmoid() if bound else -rate * z.exp().log1p()
    mixed = delta_rule(q, k, v, log_decay, (x @ w[f"{name}.beta"].T).sigmoid(), documents)
    return (rms_norm(mixed, w[f"{name}.out_norm"], model.norm_eps) * heads(gate).sigmoid()).flatten(2)


def mixture(x, w, name, model):
    """DeepSeek-V3's equations 12 to 20, and LatentMoE. Returns the output, the balance loss and each expert's count."""
    moe = model.moe

    def top_k_mask(values):
        return values >= values.sort(descending=True).values[..., moe.top_k - 1, None]

    scores = (x @ w[f"{name}.router"].T).sigmoid()
    chosen = top_k_mask(scores + w[f"{name}.router_bias"])
    gates = moe.route_scale * scores * chosen / (scores * chosen).sum(-1, keepdim=True)
    rows = x @ w[f"{name}.latent_down"].T if moe.latent_dim else x
    output = sum(gates[..., e, None] * feed_forward(rows, w, f"{name}.experts.{e}", model) for e in range(moe.experts))
    if moe.latent_dim:
        output = rms_norm(output, w[f"{name}.latent_norm"], model.norm_eps) if moe.latent_norm else output
        output = output @ w[f"{name}.latent_up"].T
    if moe.shared_experts:
        output = output + feed_forward(x, w, f"{name}.shared", model)
    frequency = top_k_mask(scores).double().mean(1) * moe.experts / moe.top_k
    probability = (scores / scores.sum(-1, keepdim=True)).mean(1)
    return output, (frequency * probability).sum(-1).mean(), chosen.sum((0, 1))


def quantile_bias(scores, bias, top_k):
    """Quantile Balancing's next bias, by sorting the scores [tokens, experts] of the whole batch."""
    tokens, experts = scores.shape
    cutoffs = (scores + bias).sort(descending=True).values[:, top_k, None]
    next_bias = -(scores - cutoffs).sort(0, descending=True).values[tokens * top_k // experts]
    return next_bias - next_bias.mean()


def depth_attention(embedding, outputs, w, name, config):
    """The read, and its weights [sources, sequences, positions, heads]."""
    residual, eps = config.residual, config.model.norm_eps
    size = 1 if residual.name == "full" else residual.block_size
    blocks = [sum(outputs[i : i + size]) for i in range(0, len(outputs), size)]
    partial = [blocks.pop()] if len(outputs) % size and name != "output" else []
    sources = torch.stack([embedding, *blocks[-(residual.window or 0) :], *partial])
    if residual.query == "none":
        logits = w[f"{name}.depth_logits"].view(len(sources), 1, 1, -1)
    else:
        if residual.query == "learned":
            query = w[f"{name}.depth_query"]
        else:
            query = rms_norm(sources[-1], 1, eps) @ w[f"{name}.depth_query_projection"].T / math.sqrt(sources.shape[-1])
        keys = rms_norm(sources, w[f"{name}.depth_key_norm"], eps) if residual.key_norm else sources
        logits = torch.stack([part.sum(-1) for part in (keys * query).chunk(residual.heads, -1)], -1)
    logits = logits * residual.logit_scale
    weights = logits.softmax(0) if residual.weighting == "softmax" else logits.sigmoid()
    return (weights.repeat_interleave(sources.shape[-1] // residual.heads, -1) * sources).sum(0), weights


def hyper_connections(embedding, outputs, w, names, eps):
    streams = torch.stack([embedding] * 4, -2)
    for name, output in zip(names, [*outputs, None], strict=False):
        if name == "output":
            return streams.sum(-2)
        scale = w[f"{name}.mhc_scales"].repeat_interleave(torch.tensor([4, 4, 16])[: len(w[f"{name}.mhc_scales"])])
        raw = scale * (rms_norm(streams.flatten(-2), 1, eps) @ w[f"{name}.mhc_projection"].T) + w[f"{name}.mhc_bias"]
        if output is None:
            return (raw[..., :4, None].sigmoid() * streams).sum(-2)
        # The first and last sublayers have no carry. Any doubly stochastic one must give the same result there.
        carry = raw[..., 8:].unflatten(-1, (4, 4)).exp() if raw.shape[-1] > 8 else torch.ones(4, 4).double()
        for _ in range(20):
            carry = carry / carry.sum(-2, keepdim=True)
            carry = carry / carry.sum(-1, keepdim=True)
        streams = carry @ streams + 2 * raw[..., 4:8, None].sigmoid() * output.unsqueeze(-2)
    raise AssertionError


def read(embedding, outputs, w, config):
    """The input of the sublayer that follows `outputs`, before its pre-norm. It starts from the embedding anew."""
    names, eps = read_names(config), config.model.norm_eps
    earlier = list(zip(names, outputs, strict=False))
    match config.residual.name:
        case "prenorm":
            return embedding + sum(outputs)
        case "rezero" | "layerscale":
            return embedding + sum(w[f"{name}.output_scale"] * output for name, output in earlier)
        case "denseformer":
            return torch.stack([embedding, *outputs], -1) @ w[f"{names[len(outputs)]}.depth_scales"]
        case "highway":
            stream = embedding
            for name, output in earlier:
                gate = (rms_norm(stream, 1, eps) @ w[f"{name}.highway_gate"].T + w[f"{name}.highway_bias"]).sigmoid()
                stream = (1 - gate) * stream + gate * output
            return stream
        case "mhc":
            return hyper_connections(embedding, outputs, w, names, eps)
    return depth_attention(embedding, outputs, w, names[len(outputs)], config)[0]


def read_names(config):
    layers = range(config.model.layers)
    return [*(f"layers.{layer}.{part}" for layer in layers for part in ("attention", "mlp")), "output"]


def sublayer(x, w, name, layer, seen, config):
    """That of the model's `layer`, with the weights of `name`."""
    model = config.model
    if name.endswith("attention"):
        kind = (layer == model.layers - 1 and model.last_attention) or model.attention[layer % len(model.attention)]
        mix = {"gqa": gqa, "swa": swa, "mla": mla, "kda": kda}[kind]
        return mix(x, w, name, model, seen.documents, seen.largest_logits.setdefault(name, [])) @ w[f"{name}.out"].T
    if not model.moe.experts or layer < model.moe.dense_layers:
        return feed_forward(x, w, name, model)
    output, aux_loss, seen.counts[f"{name}.router"] = mixture(x, w, name, model)
    seen.scores[name] = (x @ w[f"{name}.router"].T).sigmoid().flatten(0, 1)
    seen.aux_loss = seen.aux_loss + aux_loss
    seen.router_z_loss = seen.router_z_loss + (x @ w[f"{name}.router"].T).logsumexp(-1).square().mean()
    return output


def forward(w, batch, config):
    model, embedding = config.model, w["embedding"][batch.tokens]
    seen = SimpleNamespace(embedding=embedding, reads=[], outputs=[], counts={}, scores={}, largest_logits={})
    seen.aux_loss = seen.router_z_loss = 0
    seen.documents = batch.starts.cumsum(1) * bool(config.data.separate_documents)
    for number, name in enumerate(read_names(config)):
        seen.reads.append(read(embedding, seen.outputs, w, config))
        x = rms_norm(seen.reads[-1], w[f"{name}.norm"], model.norm_eps)
        if name != "output":
            seen.outputs.append(sublayer(x, w, name, number // 2, seen, config))
    seen.final, seen.logits = x, x @ w["embedding" if model.tie_embeddings else "head"].T
    return seen


def cross_entropy(logits, labels):
    scored = labels >= 0
    return -logits.log_softmax(-1)[scored].gather(1, labels[scored, None]).sum() / max(1, scored.sum())


def further_losses(w, batch, seen, config):
    """DeepSeek-V3's equations 21 to 24. Past a sequence's end the token is 0, and nothing is scored."""
    model, x, eps = config.model, seen.final, config.model.norm_eps
    for ahead in range(1, model.mtp_layers + 1):
        name = f"mtp.{ahead - 1}"
        tokens, labels, documents = (rows.roll(-ahead, 1) for rows in (batch.tokens, batch.labels, seen.documents))
        tokens[:, -ahead:], labels[:, -ahead:] = 0, -1
        embedded = rms_norm(w["embedding"][tokens], w[f"{name}.embedding_norm"], eps)
        x = torch.cat([embedded, rms_norm(x, w[f"{name}.hidden_norm"], eps)], -1) @ w[f"{name}.projection"].T
        for part in (f"{name}.attention", f"{name}.mlp"):
            x = x + sublayer(rms_norm(x, w[f"{part}.norm"], eps), w, part, model.layers - 1, seen, config)
        x = rms_norm(x, w[f"{name}.norm"], eps)
        logits = x @ w["embedding" if model.tie_embeddings else "head"].T
        yield cross_entropy(logits, labels.where(documents == seen.documents, -1))


def weights_in(state):
    kinds = ("weight", "buffer")
    return {name.partition("/")[2]: tensor.double() for name, tensor in state.items() if name.startswith(kinds)}


def losses_and_gradients(state, batch, config):
    """The terms of the objective before their weights, by the names that a step's result gives them."""
    w, model = weights_in(state), config.model
    trained = {name: tensor.requires_grad_() for name, tensor in w.items() if not name.endswith("router_bias")}
    seen, scored = forward(w, batch, config), batch.labels >= 0
    further = list(further_losses(w, batch, seen, config))
    terms = {
        "loss": (cross_entropy(seen.logits, batch.labels), 1),
        "z_loss": (seen.logits.logsumexp(-1)[scored].square().sum() / max(1, scored.sum()), model.z_loss),
        "mtp_loss": (sum(further) / max(1, len(further)), model.mtp_weight),
        "balance_loss": (seen.aux_loss, model.moe.balance_weight),
        "router_z_loss": (seen.router_z_loss, model.moe.z_loss),
    }
    gradients = torch.autograd.grad(sum(term * weight for term, weight in terms.values()), list(trained.values()))
    as_logged = {name: term if name == "mtp_loss" else term * weight for name, (term, weight) in terms.items()}
    losses = {name: torch.as_tensor(term).item() for name, term in as_logged.items()}
    return losses, dict(zip(trained, gradients, strict=True))


def loss_and_gradients(state, batch, config):
    losses, gradients = losses_and_gradients(state, batch, config)
    return losses["loss"], gradients


def newton_schulz(matrix):
    """The iteration is a polynomial in the singular values, so it is applied to them directly."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def head_rows(name, shape, model):
    """The rows of a matrix that per-head Muon takes at a time."""
    if name.endswith("attention.q"):
        return shape[0] // model.heads
    return model.head_dim if name.endswith(("attention.k", "attention.v", ".k_up", ".v_up")) else shape[0]


def updates(state, gradients, optim, lr, number, model=None):
    """What update `number`, from 1, adds to each weight: clip, then momentum, then orthogonalise."""
    norm = torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
    changes = {}
    for name, gradient in gradients.items():
        gradient, weight = gradient.double() * min(1, optim.clip_norm / norm), state[f"weight/{name}"].double()
        decays = weight.dim() == 2 and not name.endswith("_conv")
        if optim.name == "muon" and decays and not name.endswith(("embedding", "head", "router", "mhc_projection")):
            momentum = optim.momentum * state[f"muon_momentum/{name}"].double() + gradient
            rows = head_rows(name, weight.shape, model) if optim.muon_per_head else len(weight)
            blocks = (gradient + optim.momentum * momentum).split(rows)
            direction = torch.cat([newton_schulz(block) * 0.2 * math.sqrt(max(block.shape)) for block in blocks])
        else:
            mean = optim.beta1 * state[f"adam_mean/{name}"].double() + (1 - optim.beta1) * gradient
            square = optim.beta2 * state[f"adam_square/{name}"].double() + (1 - optim.beta2) * gradient**2
            direction = mean / (1 - optim.beta1**number) / ((square / (1 - optim.beta2**number)).sqrt() + optim.eps)
        rate = lr * min(1, 0.002 / optim.lr) if name.endswith(("depth_query", "depth_logits")) else lr
        changes[name] = -rate * (direction + (optim.weight_decay * weight if decays else 0))
    return changes
