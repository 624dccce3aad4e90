"""The benchmark. Run it with `python -m bench`."""
