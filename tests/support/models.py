"""The small random models on which the examples are compared with transformers."""

import json

import numpy as np

from examples import hybrid, hybrid_stack, llama, mla

# It has what Llama 3 has and SmolLM2 lacks. The short context puts channels in every rotary band.
LLAMA3 = llama.Config(
    vocab_size=256,
    hidden_size=96,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rms_norm_eps=1e-5,
    rope_theta=10000.0,
    eos_token_id=(254, 255),
    head_dim=64,
    tie_word_embeddings=False,
    llama3_rope=(8.0, 1.0, 4.0, 64),
)

# Its heads fill a wide CTA. The short context puts channels on both sides of YaRN's ramp.
DEEPSEEK_V3 = hybrid.Config(
    layer_types=(hybrid_stack.ATTENTION,) * 2,
    num_attention_heads=20,
    q_lora_rank=48,
    yarn=mla.Yarn(original_max_position_embeddings=256),
    rms_norm_eps=1e-6,
)


def save_llama3(folder, config_fields):
    """Writes LLAMA3's weights as a checkpoint of two files."""
    from safetensors.numpy import save_file

    weights = llama.random_weights(LLAMA3)
    names = {"embed": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}
    outer = {f"{name}.weight": np.asarray(weights[key]) for key, name in names.items()}
    inner = {
        f"model.layers.{i}.{name}.weight": weight
        for name, stack in weights["layers"].items()
        for i, weight in enumerate(np.asarray(stack))
    }
    files = {"model-00001-of-00002.safetensors": outer, "model-00002-of-00002.safetensors": inner}
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    where = {name: file for file, tensors in files.items() for name in tensors}
    index = {"metadata": {}, "weight_map": where}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config_fields))
