"""The keywords of `make_append`, by name."""

from tests.support.problems import E5M2, FP16, FP32, INT8

_TRANSPOSED = {"layout": "vectorized", "transposed_v": True}
_LATENT = {"layout": "latent", "heads": 1}

CASES = {
    "NHD": {"count": 19},
    "HND_float32_tokens": {"layout": "HND", "dtype": FP16, "token_dtype": FP32, "page_size": 3},
    "heads_first_192_128": {"layout": "heads_first", "head_dim": 192, "value_dim": 128},
    "interleaved_fp8_per_token": {"layout": "interleaved", "scales": "token", "head_dim": 80},
    "vectorized_float32": {"layout": "vectorized", "dtype": FP32, "head_dim": 32},
    "vectorized_fp8_mixed_scales": _TRANSPOSED | {"scales": ("head", "token")},
    "latent_fp8": _LATENT | {"head_dim": 576, "scales": "token"},
    "one_token_fp8_per_tensor": {"count": 1, "scales": ("tensor", "none")},
    "int8_mixed_scales": {"scales": ("token", "head"), "quantized": INT8},
    "e5m2_mixed_scales": {"scales": ("tensor", "token"), "quantized": E5M2},
}

_LLAMA = {"count": 4099, "heads": 8, "head_dim": 128}
GPU_CASES = {
    **{
        f"prompt_{layout}_{scales}": _LLAMA | {"layout": layout, "scales": scales}
        for layout in ("NHD", "HND", "heads_first", "interleaved", "vectorized")
        for scales in (None, "token")
    },
    **{
        f"prompt_{dtype.__name__}_{name}": _LLAMA | kind | {"quantized": dtype, "scales": "token"}
        for dtype in (INT8, E5M2)
        for name, kind in (("NHD", {}), ("transposed_v", _TRANSPOSED), ("latent", _LATENT))
    },
    "prompt_transposed_v": _LLAMA | _TRANSPOSED,
    "prompt_transposed_v_fp8": _LLAMA | _TRANSPOSED | {"scales": "head", "token_dtype": FP32},
    "prompt_float32_to_bfloat16": _LLAMA | {"token_dtype": FP32},
    "prompt_512": _LLAMA | {"head_dim": 512, "layout": "vectorized", "scales": "token"},
    "prompt_latent": _LATENT | {"count": 4099, "head_dim": 576, "page_size": 1},
    "prompt_latent_fp8": _LATENT | {"count": 4099, "head_dim": 320, "scales": "tensor"},
    "70000_tokens": {"count": 70000, "heads": 1, "head_dim": 8, "page_size": 784},
}
