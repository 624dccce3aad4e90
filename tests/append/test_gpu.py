"""What only a GPU can show of an append."""

import pytest

from tests.append.cases import CASES
from tests.append.problems import make_append
from tests.support import gpu_clock

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_one_launch_and_no_temporary(kernel, name):
    problem = make_append(**CASES[name])

    def step(cache, arrays):
        return None, problem.step(cache, *arrays, backend=kernel)

    arrays = problem.tokens, problem.slots.astype("int32")
    assert gpu_clock.only_launch(step, problem.cache, arrays).startswith("append_tokens")
