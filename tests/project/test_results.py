"""What is made of the benchmark's results: judging a change, and the docs' figures."""

import json
import subprocess

import jax
import pytest

from bench import __main__ as bench
from bench import compare, compiling, groups, machine, report, runner


def entry(us, mad=0.0, role="ours"):
    return {"role": role, "chain_us": us, "chain_mad": mad, "us": us, "mad": mad}


def row(name, us, mad=0.0, **others):
    return {"workload": "decode", "case": name, "times": {"ours": entry(us, mad), **others}}


def write(path, *rows, device="H100"):
    path.write_text(json.dumps({"device": device, "rows": rows}))
    return str(path)


def run_compare(tmp_path, *rows, device="H100"):
    before = write(tmp_path / "before.json", row("a", 100), row("b", 100))
    with pytest.raises(SystemExit) as ended:
        bench.main(["compare", before, write(tmp_path / "after.json", *rows, device=device)])
    return ended.value.code


@pytest.mark.parametrize(
    ("a", "b", "mad", "status", "says"),
    [
        (96, 102.9, 0.3, 0, "Keep the change."),
        (99.6, 99.6, 0, 1, "gains less than 0.5%"),
        (99, 99, 2.5, 1, "gains less than 1.3%"),
        (50, 103.1, 0, 1, "decode: b (chain) loses 3.1%"),
        (90, 90, 2.8, 1, "decode: a (busy) deviates by 3.1%"),
    ],
)
def test_compare_judges_a_change(a, b, mad, status, says, tmp_path, capsys):
    assert run_compare(tmp_path, row("a", a, mad), row("b", b), row("new", 1)) == status
    assert says in capsys.readouterr().out


def test_compare_sees_a_loss_that_only_the_chain_shows(tmp_path, capsys):
    with_gaps = row("a", 80)
    with_gaps["times"]["ours"]["chain_us"] = 110
    assert run_compare(tmp_path, with_gaps) == 1
    assert "decode: a (chain) loses 10.0%" in capsys.readouterr().out
    files = [str(tmp_path / name) for name in ("before.json", "after.json")]
    assert compare.main([*files, "--clock", "busy"]) == 0


@pytest.mark.parametrize(
    ("us", "flags", "status"), [(100, [], 1), (102, ["--refactor"], 0), (104, ["--refactor"], 1)]
)
def test_compare_takes_one_run_with_its_baseline(us, flags, status, tmp_path):
    path = write(tmp_path / "run.json", row("a", us, **{"baseline ours": entry(100)}))
    assert compare.main([path, *flags]) == status


@pytest.mark.parametrize(
    ("rows", "device", "says"),
    [
        ([row("a", 1)], "H200", "Make both on one card"),
        ([row("c", 1)], "H100", "No case has the column 'ours' in both"),
        ([{}], "H100", "after.json holds no results"),
    ],
)
def test_compare_refuses_runs_that_differ(rows, device, says, tmp_path, capsys):
    assert run_compare(tmp_path, *rows, device=device) == 2
    assert says in capsys.readouterr().err


def test_compare_reads_the_recorded_results(capsys):
    assert compare.main([str(report.path("headline"))] * 2) == 1
    assert "changes by +0.0%" in capsys.readouterr().out


def test_compare_reads_a_run_that_has_only_kernel_times(tmp_path, capsys):
    sure, unsure = (row(x, 0) | {"times": {"ours": {"us": 90}}} for x in "ab")
    sure["times"]["ours"]["mad"] = 0.1
    assert run_compare(tmp_path, sure, unsure) == 0
    assert "since a run lacks them or their deviation: 3" in capsys.readouterr().out


def test_scoreboard_counts_each_library_by_its_best_column():
    cudnn = {"cuDNN paged": entry(200, role="peer"), "cuDNN dense": entry(100, role="peer")}
    rows = [
        row(str(us), us, **cudnn, read=entry(1, role="floor")) for us in (50, 102.9, 103.1, 125)
    ]
    rows.append(row("small", 3.8, FlashInfer=entry(3.4, role="peer")))
    _, _, *lines = report.scoreboard(rows).splitlines()
    assert [[cell.strip() for cell in line.split("|")[2:7]] for line in lines] == [
        ["cuDNN", "1", "1", "2", "0.80x to 2.00x"],
        ["FlashInfer", "0", "1", "0", "0.89x to 0.89x"],
    ]
    assert "Worst: 125.0 us, cuDNN dense 100.0, on 125." in report.summaries(rows)


def test_a_case_counts_once_by_its_newest_run_and_needs_a_peer_to_be_summarised():
    new = {"date": "2026-02-01", "rows": [row("a", 1)]}
    old = {"date": "2026-01-01", "rows": [row("a", 2), row("b", 3)]}
    assert report.newest_rows([new, old]) == [row("a", 1), row("b", 3)]
    assert not report.summaries(old["rows"]).strip()


@pytest.mark.parametrize("change", [{"group": None}, {"commit": "1234567-dirty"}, {"commit": None}])
def test_only_a_whole_run_of_a_clean_commit_is_reported(change, tmp_path, monkeypatch):
    run = report.recorded("headline")
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    report.path("headline").write_text(json.dumps(run | change))
    with pytest.raises(SystemExit, match="not a whole run of headline"):
        report.recorded("headline")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A clean checkout, with a source file and a record."""
    results = tmp_path / "bench/results"
    results.mkdir(parents=True)
    for file in (tmp_path / "source.py", results / "h200_sharing.json"):
        file.write_text("{}")
    for command in ("init", "add .", "-c user.name=test -c user.email= commit -m first"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(report, "RESULTS", results)
    return tmp_path


def test_one_run_records_each_group_whole_and_leaves_the_commit_clean(checkout, monkeypatch):
    head = machine.describe() | {"device": "NVIDIA H200"}
    monkeypatch.setattr(machine, "describe", lambda: head)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(compiling, "compile_all", lambda cases: None)
    monkeypatch.setattr(runner, "run", lambda cases, _: [case.label for case in cases])
    bench.main(["record", "--groups", "sharing", "hybrid"])
    for name in ("sharing", "hybrid"):
        assert report.recorded(name, "h200")["rows"] == [x.label for x in groups.GROUPS[name]]
    assert machine.commit() == head["commit"]


@pytest.mark.parametrize(("platform", "says"), [("cpu", "needs a GPU"), ("gpu", "Commit your")])
def test_recording_needs_a_gpu_and_a_clean_commit(platform, says, checkout, monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    (checkout / "source.py").write_text("changed")
    with pytest.raises(SystemExit):
        bench.main(["record"])
    assert says in capsys.readouterr().err
