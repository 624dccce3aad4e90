"""KDA prefill on the tensor cores: one kernel summarises every chunk, and another scans them."""
