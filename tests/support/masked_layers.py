"""One attention layer each of Gemma 4, Llama 4 and gpt-oss, with real head sizes.

Weights and inputs come from a seed, so that transformers and the tests make the same ones.
"""

import dataclasses

import numpy as np

HIDDEN, TOKENS, REACH, ROPE_THETA, EPS = 32, 200, 48, 10000.0, 1e-6
IMAGES = (5, 75), (110, 130)  # The first is longer than the window.


@dataclasses.dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    has_bias: bool = False

    def weights(self):
        """Returns them by their names in a checkpoint. Each family has only some."""
        rng = np.random.default_rng(self.heads)
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"q": (q, HIDDEN), "k": (kv, HIDDEN), "v": (kv, HIDDEN), "o": (HIDDEN, q)}
        found = {"sinks": rng.uniform(0, 5, self.heads)}
        for name, shape in shapes.items():
            found[f"{name}_proj.weight"] = rng.standard_normal(shape) / shape[1] ** 0.5
            found[f"{name}_proj.bias"] = rng.standard_normal(shape[0]) * self.has_bias / 4
            found[f"{name}_norm.weight"] = rng.uniform(0.2, 0.5, self.head_dim)
        return {name: x.astype(np.float32) for name, x in found.items()}


LAYERS = {
    "gemma4": Layer(4, 2, 256),
    "llama4": Layer(5, 1, 128),
    "gpt_oss": Layer(8, 1, 64, has_bias=True),
}


def hidden_states():
    return np.random.default_rng(0).standard_normal((TOKENS, HIDDEN), np.float32)


def is_image():
    return np.any([np.isin(np.arange(TOKENS), range(*image)) for image in IMAGES], axis=0)
