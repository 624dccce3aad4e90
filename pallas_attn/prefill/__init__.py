"""Prefill: many query tokens per request, over dense, packed or paged keys.

The public function takes this package's name as an attribute of `pallas_attn`. So reach the
modules here with `from pallas_attn.prefill import ...`.
"""
