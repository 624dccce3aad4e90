"""Programs that use pallas_attn."""
