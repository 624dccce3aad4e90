"""What a call makes the GPU do, by the benchmark's profiler: kernels, and copies too."""

import jax

from bench import clocks


def events(run):
    """Returns each kernel and copy of `run()`, in the order in which they start."""
    on_gpu, _ = clocks.profile(run)
    return on_gpu


def microseconds(run, repeats=30):
    """Returns the time for which a call of `run()` keeps the GPU busy."""

    def calls():
        jax.block_until_ready([run() for _ in range(repeats)])
        return repeats

    median, _ = clocks.median_and_deviation(clocks.busy_times({"run": calls})["run"].rounds)
    return median


def microseconds_in_place(step, pool, arrays):
    """The same for `step(pool, arrays)`, which is donated the pool that it last returned."""
    step = jax.jit(step, donate_argnums=0)

    def run():
        nonlocal pool
        out, pool = step(pool, arrays)
        return out

    return microseconds(run)


def only_launch(step, state, arrays):
    """Returns the name of the one kernel that a step on a donated pool runs, with no scratch."""
    state, arrays = jax.device_put((state, arrays))
    compiled = jax.jit(step, donate_argnums=0).lower(state, arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024
    _, state = jax.block_until_ready(compiled(state, arrays))  # The first call loads the program.
    (launch,) = events(lambda: compiled(state, arrays))
    return launch.name
