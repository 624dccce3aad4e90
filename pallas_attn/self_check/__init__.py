"""The rows of `python -m pallas_attn`, each with its result in plain NumPy."""
