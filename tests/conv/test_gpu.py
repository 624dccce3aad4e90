"""What only a GPU can show of the convolution: launches, huge pools and repeatability."""

import pytest

from tests.conv.cases import CASES, GPU_CASES
from tests.conv.problems import make_conv
from tests.support import gpu_clock
from tests.support.states import assert_far_slots_serve, assert_repeats_agree

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["decode", "padded_drafts", "packed_forks"])
def test_one_launch_and_no_temporary(kernel, name):
    problem = make_conv(**CASES[name])
    assert gpu_clock.only_launch(*problem.call(kernel)).startswith("causal_conv")


def test_1000_repeats_give_equal_bits(kernel):
    assert_repeats_agree(make_conv(**GPU_CASES["384_by_2"] | {"width": 4}), kernel)


@pytest.mark.alone
def test_slot_past_element_2_to_the_31(backend):
    assert_far_slots_serve(make_conv(lens=[70, 1], channels=1024), backend)
