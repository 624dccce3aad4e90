"""Running the benchmark: its cases, its chains, its clocks and its checks."""

import dataclasses
import json
import pathlib
import shutil
import subprocess
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from bench import __main__ as bench
from bench import (
    chain,
    checking,
    clocks,
    compiling,
    groups,
    machine,
    model,
    pytorch,
    rollout,
    runner,
)
from bench.case import Contender
from bench.clocks import Event
from tests.support.machine import ON_GPU

no_gpu = pytest.mark.skipif(ON_GPU, reason="It runs the small cases")
(SPARSE,) = (case for case in groups.SMALL if case.workload == "sparse decode")


@pytest.fixture
def replays_take_a_second(monkeypatch):
    """Runs them, and gives a time that the machine's load cannot change."""

    def seconds(replay, times):
        replay(times)
        return times

    monkeypatch.setattr(clocks, "_seconds", seconds)


@no_gpu
def test_benchmark_with_no_gpu_says_so_and_an_update_is_one_whole_run(tmp_path):
    path = tmp_path / "run.json"
    old_row = {"workload": SPARSE.workload, "case": SPARSE.name, "times": {"stale": {}}}
    path.write_text(json.dumps({"rows": [old_row]}))
    command = [sys.executable, "-m", "bench", "--only", "KDA decode:", "--update", "--out", path]
    run = subprocess.run(command, cwd=machine.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "No GPU" in run.stdout
    assert "| 2 requests reading 67 of 1000 keys; heads 6/1 of 256, fp16" in run.stdout
    assert "Not run: FlashInfer needs a GPU." in run.stdout

    results = json.loads(path.read_text())
    assert (results["device"], results["versions"]["jax"]) == ("cpu", jax.__version__)
    assert (results["commit"], results["group"]) == (machine.commit(), None)
    columns = [list(row["times"]) for row in results["rows"]]
    assert columns == [["ours", "copy"], ["ours", "XLA gather", "read"]]


def run_with_baseline(folder, sparse_decode):
    """Runs a case beside a copy of the library in which that source replaces the function."""
    library = shutil.copytree(pathlib.Path(pa.__file__).parent, folder / "pallas_attn")
    with (library / "__init__.py").open("a") as file:
        file.write(f"right = sparse_decode\nsparse_decode = {sparse_decode}")
    cases = [dataclasses.replace(SPARSE, columns=("ours",))]
    return runner.run(cases, compiling.compile_all(cases, baseline=folder))


@no_gpu
def test_a_baseline_runs_another_library_and_is_checked_too(tmp_path):
    with pytest.raises(SystemExit, match="baseline ours gave a wrong result"):
        run_with_baseline(tmp_path, "lambda *x, **kw: 1.1 * right(*x, **kw)")


@no_gpu
def test_a_baseline_that_lacks_an_argument_is_left_out(tmp_path):
    (row,) = run_with_baseline(tmp_path, "lambda q: q")
    assert list(row["times"]) == ["ours"]
    assert "argument" in row["not_run"]["baseline ours"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--only", "no such case"], "matches none of:\n  prefill: 1 prompt of"),
        (["--columns", "theirs"], "--columns ['theirs'] are not among"),
        (["--baseline", "no-such-commit"], "--baseline must be a commit"),
        (["--update", "--out", "no/such.json"], "--update needs an earlier run"),
    ],
)
def test_a_bad_flag_is_named_before_anything_compiles(flags, says, capsys):
    with pytest.raises(SystemExit):
        bench.main(flags)
    assert says in capsys.readouterr().err


def test_an_update_drops_no_row(tmp_path, capsys):
    path = tmp_path / "run.json"
    stored = json.dumps({"rows": [{"workload": "depth", "case": "1 x 256", "page_size": 64}]})
    path.write_text(stored)
    with pytest.raises(SystemExit):
        bench.main(["--update", "--out", str(path)])
    assert "cannot run 'depth: 1 x 256, pages of 64'" in capsys.readouterr().err
    assert path.read_text() == stored


@pytest.mark.parametrize("name", groups.GROUPS)
def test_a_group_is_selected_whole_and_its_cases_have_different_names(name):
    args = bench._parser().parse_args(["--group", name])
    assert bench._select(args, on_gpu=True) == groups.GROUPS[name]


def test_versions_are_those_of_the_packages_that_are_imported(tmp_path, monkeypatch):
    (tmp_path / "jax-0.1.dist-info").mkdir()
    (tmp_path / "jax-0.1.dist-info/METADATA").write_text("Name: jax\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert machine.versions()["jax"] == jax.__version__


def test_benchmark_notices_a_wrong_result():
    want = np.ones((2, 64), np.float32)
    assert checking.fault([want], want) is None
    assert "wrong result" in checking.fault([want, want * np.float32([[1], [1.04]])], want)
    assert "wrong result" in checking.fault([(want, want * np.nan)], (want, want))


def test_a_chain_makes_every_call_and_leaves_the_callers_pool_alone():
    counter = Contender(lambda pool, step: (pool, pool + step), in_place=True)
    argument = jnp.zeros(1), jnp.ones(1)
    length = chain.Length(calls=6, copies=2, laps=5)
    program = chain.lower(counter, argument, length).compile()
    replayed = chain.JaxChain(counter, program, argument, length)
    replayed.replay(2)
    assert [float(pool[0]) for _, pool in replayed.results()] == [30, 30]
    assert argument[0] == 0


@pytest.mark.gpu
def test_xla_neither_merges_nor_hoists_the_calls_of_a_chain():
    same_each_time, argument = Contender(jnp.sin), jnp.ones(1024)
    length = chain.Length(calls=6, copies=2, laps=5)
    program = chain.lower(same_each_time, argument, length).compile()
    replayed = chain.JaxChain(same_each_time, program, argument, length)
    replayed.replay(1)
    on_gpu, _ = clocks.profile(replayed.profiled)
    assert sum("sin" in event.name for event in on_gpu) == 30


def test_busy_time_counts_overlap_once_and_gaps_not_at_all():
    spans = [(20, 21), (0, 10), (2, 4), (8, 13)]
    assert clocks.busy_time(Event("", *span) for span in spans) == 14


def test_contenders_take_turns_and_a_replays_start_is_left_out(monkeypatch):
    now, order = [0.0], []

    def contender(name, seconds):
        def replay(times):
            now[0] += 5 + times * seconds
            order.append(name)

        return replay

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    found = clocks.replay_times({"a": contender("a", 1), "b": contender("b", 2)}, rounds=8)
    assert found == {"a": [1e6] * 8, "b": [2e6] * 8}
    rounds = np.reshape(order[::3], (8, 2)).tolist()
    assert {tuple(names) for names in rounds} == {("a", "b"), ("b", "a")}


@pytest.mark.parametrize("stalled", [8, 15])  # As long as the three replays, and longer.
def test_a_round_in_which_the_host_stalled_is_taken_again(monkeypatch, stalled):
    seconds = iter([stalled, 8, stalled, 8, 6, 8])  # One replay and three, in turn.
    monkeypatch.setattr(clocks, "_seconds", lambda *_: next(seconds))
    assert clocks.replay_times({"a": lambda _: None}, rounds=1) == {"a": [1e6]}


def test_replays_that_take_no_time_are_refused(monkeypatch):
    monkeypatch.setattr(clocks, "_seconds", lambda *_: 5)
    with pytest.raises(RuntimeError, match="Three replays of idle took no longer than one"):
        clocks.replay_times({"idle": lambda _: None})


def test_a_peer_counts_with_its_fastest_right_setting(monkeypatch):
    want = np.ones((2, 64), np.float32)

    def refuses(_):
        raise RuntimeError("no such kernel\nand a long story")

    kernels = {"slow": np.abs, "fast": np.positive, "wrong": np.negative, "no": refuses}
    costs = {np.abs: 3.0, np.positive: 2.0, np.negative: 1.0}

    def fake_chain(kernel, inputs, length):
        return types.SimpleNamespace(
            length=chain.SINGLE_CALL,
            replay=lambda _: costs[kernel],
            results=lambda: [kernel(*inputs[0])],
        )

    monkeypatch.setattr(pytorch, "from_jax", lambda arrays: arrays)
    monkeypatch.setattr(pytorch, "TorchChain", fake_chain)
    monkeypatch.setattr(clocks, "replay_times", lambda x, *_: {k: [f(1)] for k, f in x.items()})
    planners = {name: lambda kernel=kernel: kernel for name, kernel in kernels.items()}
    peer = compiling.Column(Contender(lambda _: planners, role="peer", in_pytorch=True))
    row = runner._time_chains(SPARSE, compiling.Programs(lambda: want, np.copy, {"peer": peer}))
    found = row["times"]["peer"]
    assert (found["setting"], found["chain_us"]) == ("fast", 2.0)
    assert "wrong result" in found["tried"]["wrong"]
    assert found["tried"]["no"] == "refused: no such kernel"


@pytest.mark.gpu
@pytest.mark.usefixtures("default_numerics", "replays_take_a_second")
def test_rollout_benchmark_times_each_column():
    (row,) = rollout.measure(model.SMALL, rollout.SMALL_BATCHES, repeats=1)
    assert row["ms"] == {"unshared": 1000, "shared": 1000, "allocator": 1000 / 32}


@pytest.mark.usefixtures("default_numerics", "replays_take_a_second")
def test_model_benchmark_times_each_column(monkeypatch):
    monkeypatch.setattr(model, "ATTENTION", {x: model.ATTENTION[x] for x in ("ours", "XLA gather")})
    monkeypatch.setattr(model, "LAYERS", ("unrolled",))
    (row,) = model.measure(model.SMALL, model.SMALL_BATCHES, repeats=1)
    assert list(row["ms"]) == ["ours", "ours, awaited", "XLA gather", "floor"]

    # A step reads bfloat16 weights, and 220 tokens in each layer. The floor's replay is ten reads.
    config = model.SMALL
    outer, layer = (
        sum(map(np.prod, x.values())) for x in (config.outer_shapes, config.layer_shapes)
    )
    step_bytes = 2 * (outer + 2 * (layer + 220 * 2 * 64))
    floor = 1000 * step_bytes / (10 * (2**30 if ON_GPU else 2**22))
    assert list(row["ms"].values()) == [1000, 1000, 1000, round(floor, 2)]


@pytest.mark.usefixtures("replays_take_a_second")
def test_model_benchmark_reports_wrong_logits_from_cudnn_and_stops_on_others():
    def row_with_a_wrong(column):
        right, wrong = (lambda *_, x=x: (jnp.full((1, 4), x), None) for x in (1.0, 1.1))
        return model._time_columns({"ours": right, column: wrong}, {}, None, (), None, 1)[0]

    row = row_with_a_wrong("cuDNN paged")
    assert "wrong result" in row["not_run"]["cuDNN paged"]
    assert "cuDNN paged" not in row["ms"]
    with pytest.raises(SystemExit, match="XLA gather"):
        row_with_a_wrong("XLA gather")
