"""V-JEPA from the paper's description, one clip at a time in float64. It shares no code with ours.

`weights` is a state dictionary, and `config` gives the patch's side, the heads and RoPE's theta.
"""

import itertools
import math

import torch


def standardised(x, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def norm(weights, name, x):
    return standardised(x, 1e-6) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def swiglu(weights, name, x):
    hidden = linear(weights, f"{name}up", x)
    half = hidden.shape[-1] // 2
    gate, value = hidden[..., :half], hidden[..., half:]
    return linear(weights, f"{name}down", gate / (1 + torch.exp(-gate)) * value)


def turned(x, places, theta):
    """RoPE as a product of complex numbers. Attention then takes the real part of q conj(k)."""
    half, planes = x.shape[-1] // 2, x.shape[-1] // 6
    angles = torch.zeros(len(x), half, dtype=torch.float64)
    for axis, i in itertools.product(range(3), range(planes)):
        angles[:, axis * planes + i] = places[:, axis] * theta ** (-i / planes)
    return torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)


def transformer(weights, name, x, places, heads, theta):
    for depth in itertools.count():
        block = f"{name}.blocks.{depth}"
        if f"{block}.qkv.weight" not in weights:
            return norm(weights, f"{name}.norm", x)
        qkv = linear(weights, f"{block}.qkv", norm(weights, f"{block}.norm1", x))
        outputs = []
        for q, k, v in zip(*(part.chunk(heads, -1) for part in qkv.chunk(3, -1))):
            scores = (turned(q, places, theta) @ turned(k, places, theta).conj().T).real
            outputs.append((scores / math.sqrt(q.shape[-1])).softmax(-1) @ v)
        x = x + linear(weights, f"{block}.out", torch.cat(outputs, -1))
        x = x + swiglu(weights, f"{block}.", norm(weights, f"{block}.norm2", x))


def tokens(clip, side):
    clip = clip.double() / 255
    clip = (clip - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    cells = range(clip.shape[1] // side)
    places = list(itertools.product(range(len(clip) // 2), cells, cells))
    patches = [
        clip[2 * t : 2 * t + 2, r * side : (r + 1) * side, c * side : (c + 1) * side].flatten()
        for t, r, c in places
    ]
    return torch.stack(patches), torch.tensor(places)


def encode(weights, config, which, patches, places):
    x = linear(weights, f"{which}.embed", patches)
    return transformer(weights, f"{which}.body", x, places, config.heads, config.theta)


def error(weights, config, clip, context, target, mask_token):
    """Eq. S1 for one clip. `context` and `target` are lists of token indices."""
    patches, places = tokens(clip, config.patch)
    truth = standardised(encode(weights, config, "target_encoder", patches, places), 1e-5)
    latents = encode(weights, config, "encoder", patches[context], places[context])
    blanks = weights["predictor.mask_tokens"][[mask_token] * len(target)]
    x = torch.cat([linear(weights, "predictor.embed", latents), blanks])
    heads = config.predictor_heads
    x = transformer(weights, "predictor.body", x, places[context + target], heads, config.theta)
    prediction = linear(weights, "predictor.project", x[len(context) :])
    return (prediction - truth[target].detach()).abs().mean()


def doubles(state):
    return {name: tensor.detach().double().requires_grad_() for name, tensor in state.items()}
