"""Selecting in Mosaic GPU: one launch ranks every token, and one or two keep the best."""

import jax

from pallas_attn.ops.select.call import SelectOperands, SelectOptions
from pallas_attn.ops.select.mosaic_config import MosaicSelectConfig
from pallas_attn.ops.select.mosaic_scores import rank_tokens
from pallas_attn.ops.select.mosaic_top_k import keep_best


def select(static: tuple[SelectOptions, MosaicSelectConfig], operands: SelectOperands) -> jax.Array:
    """Returns the positions."""
    return keep_best(*static, operands, rank_tokens(*static, operands))
