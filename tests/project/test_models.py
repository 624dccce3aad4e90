"""Every model family in the docs gets a kernel for each of its calls."""

import jax
import pytest

from pallas_attn.core import backends
from scripts import model_table
from scripts.support_table import unsupported
from tests.support.machine import H100, needs_mosaic


@needs_mosaic
@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("family", model_table.FAMILIES)
def test_no_call_falls_back_on_an_h100(family):
    """A fall-back warns, which is an error in this suite. Only Mosaic's launch has that option."""
    for name, call in model_table.calls_of(family):
        if family == "OLMo Hybrid" and name.startswith("kda_"):  # Its heads of 96/192 need Triton.
            assert unsupported(call)["triton"] is None
            continue
        with backends.tracing_for(H100):
            assert "reduction_scratch_bytes" in str(jax.make_jaxpr(call)()), name


def test_the_table_is_what_the_code_says():
    page = model_table.current_page()
    assert "DeepSeek V3" in page
    assert model_table.PAGE.read_text() == page, "Run python -m scripts.model_table."
