import collections
import dataclasses
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import oracle
from jax_fp4.__main__ import main
from jax_fp4._cli import timing
from jax_fp4._cli.bench import cases, data, models, plot, programs, report, transformer
from jax_fp4._cli.bench.worker import Worker
from jax_fp4_kernels.core.target import TARGETS


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)


def bench(tmp_path, *arguments):
    status = main(["bench", *arguments, "--json", str(tmp_path / "out.json")])
    return status, json.loads((tmp_path / "out.json").read_text())["cases"]


def test_own_shape_is_timed_checked_and_written(tmp_path, capsys):
    status, (case,) = bench(tmp_path, "2,3,40,64", "--format", "mxfp4")
    assert status == 0
    assert (case["batch"], case["m"], case["n"], case["k"]) == (2, 3, 40, 64)
    assert {"dense", "scaled_dot", "ours", "ours:fp4", "ours:quantize", "ours:fp8"} <= {
        name for name, f in case["contenders"].items() if f["us"] > 0 and f["error"] < 0.01
    }
    assert re.search(r"\| 2,3,40,64 +\| mxfp4 +\| +\d", capsys.readouterr().out)


def test_the_other_sets_check_out(tmp_path, monkeypatch):
    sets = ("convert", "backward", "scan", "experts", "layers")
    for name in sets:
        small = [
            dataclasses.replace(c, batch=min(c.batch, 4), m=8, n=64, k=64, chosen=min(c.chosen, 2))
            for c in (cases.SETS[name][0], cases.SETS[name][-1])
        ]
        monkeypatch.setitem(cases.SETS, name, small if name == "layers" else small[1:])
    status, found = bench(tmp_path, "--sets", ",".join(sets))
    assert status == 0 and [case["set"] for case in found] == [*sets, "layers"]
    assert all("us" in f for case in found for f in case["contenders"].values())


def test_a_wrong_or_failing_contender_gets_no_time_and_stops_no_other(tmp_path, monkeypatch):
    matmul = programs.matmul
    monkeypatch.setattr(programs, "matmul", lambda *x, **k: matmul(*x, **k).at[2, 17].add(1))
    monkeypatch.setattr(programs, "_scaled_dot", lambda a, w: 1 / 0)
    arguments = ("3,40,64", "--format", "nvfp4", "--contenders", "dense,scaled_dot,ours")
    status, (case,) = bench(tmp_path, *arguments)
    figures = case["contenders"]
    assert status == 1 and figures["dense"]["us"] > 0 and "us" not in figures["ours"]
    assert "wrong result" in figures["ours"]["failure"]
    assert "ZeroDivisionError" in figures["scaled_dot"]["failure"]


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_activations_survive_their_quantiser(kind):
    values = data.pool(kind, 77).values
    np.testing.assert_array_equal(oracle.quantized(values, kind, global_scale="row"), values)


def test_unrolled_calls_are_neither_merged_nor_dropped():
    call = timing.Call(lambda a, w: jnp.sin(a) @ w, jnp.ones((4, 8)), jnp.ones((8, 8)), calls=5)
    timer = timing.Timer(call, timing.Machine("rocm", TARGETS["gfx950"], 1 << 20, False))
    figures, _ = timer.measure()
    assert (figures["calls"], figures["copies"]) == (5, 5)
    text = timer.compiled.as_text()
    assert len(re.findall(r" (?:dot|custom-call)\(", text)) == 5


def test_copies_exceed_the_cache_four_times(monkeypatch):
    monkeypatch.undo()
    assert [timing.cold_copies(n, 50) for n in (1, 66, 200, 201)] == [201, 4, 2, 1]


@pytest.fixture
def tiny_decoders(monkeypatch):
    sizes = models.Transformer(64, 32, 4, 2, 16)
    monkeypatch.setitem(models.TRANSFORMERS, "dense", sizes)
    monkeypatch.setitem(models.TRANSFORMERS, "mixture", sizes._replace(experts=4, chosen=2))
    monkeypatch.setattr(timing, "REPEATS", 2)
    for name, model, chosen in ("decode", "dense", 1), ("prefill", "mixture", 2):
        case = cases.Case(name, "nvfp4", 2, 18, 64, 64, model, chosen)
        monkeypatch.setitem(cases.SETS, name, [case])


def test_decoder_layers_agree_with_their_dense_twin(tmp_path, tiny_decoders):
    status, found = bench(tmp_path, "--sets", "decode,prefill")
    timed = [sorted(n for n, f in case["contenders"].items() if f["us"] > 0) for case in found]
    ours = ["ours", "ours:by-hand", "ours:fp8"]
    assert status == 0 and timed == [["dense", *ours], ours]


def test_a_wrong_decoder_layer_gets_no_time(tmp_path, tiny_decoders, monkeypatch):
    monkeypatch.setattr(transformer, "mlp", lambda x, gate_up, down: x)
    status, (case,) = bench(tmp_path, "--sets", "decode", "--contenders", "ours:by-hand")
    assert status == 1 and "wrong result" in case["contenders"]["ours:by-hand"]["failure"]


def test_a_run_is_compared_with_a_baseline(tmp_path, capsys):
    first, second = cases.SETS["gemv"][:2]
    report.write_json(
        tmp_path / "old", {"device": ""}, {c: {"ours": {"us": 8.0}} for c in (first, second)}
    )
    now = {first: {"ours": {"us": 2.0}}, second: {"ours": {"us": 8.0}}}
    assert "2.00 (1.00 to 4.00; 2)" in report.speedups(now, report.read_json(tmp_path / "old")[1])
    (tmp_path / "old").write_text("[]")
    assert main(["bench", "--baseline", str(tmp_path / "old")]) == 2
    assert "not a file from `bench --json`" in capsys.readouterr().err


def test_speedups_are_over_the_faster_dense_rival_and_give_the_worst_case():
    first, second, third = [case for case in cases.wide(0) if case.m == 1][:3]
    results = {
        first: {"dense": {"us": 30.0}, "cublas": {"us": 20.0}, "ours": {"us": 2.5}},
        second: {"dense": {"us": 5.0}, "ours": {"us": 10.0}},
        third: {"dense": {"us": 5.0}, "ours": {"failure": "no"}},
    }
    assert re.search(r"wide, M = 1 +\| 2.00 \(0.50 to 8.00; 2\)", report.speedups(results, {}))


@pytest.mark.parametrize("command", [["bench"], ["tune", "--format", "nvfp4"]])
@pytest.mark.parametrize(
    ("shape", "why"), [("1,4294967296,64", "below 2^31"), ("1,2000000000,65536", "GiB of memory")]
)
def test_a_shape_too_large_is_refused_before_any_work(capsys, command, shape, why):
    with pytest.raises(SystemExit, match="2"):
        main([*command, shape])
    assert why in capsys.readouterr().err


def test_a_plot_needs_a_curve(tmp_path):
    pytest.importorskip("matplotlib")
    results = {c: {"dense": {"us": 9.0}, "ours": {"us": c.m}} for c in cases.SETS["cpu"][:2]}
    assert plot.draw(tmp_path / "plot.svg", "a device", results)
    assert "MXFP4, N = 4096" in (tmp_path / "plot.svg").read_text()
    assert not plot.draw(tmp_path / "none.svg", "a device", dict([*results.items()][:1]))


def test_a_saved_run_is_shown_and_its_layers_are_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    times = {"dense": 12.0, "ours": 6.0, "ours:by-hand": 5.0, "ours:fp8": 4.0}
    run = {
        case: {name: {"us": times[name]} for name in case.contenders if name in times}
        for name in ("decode", "prefill", "wide")
        for case in cases.SETS[name]
    }
    report.write_json(saved := tmp_path / "run.json", {"device": "a card"}, run)
    options = ["--sets", "decode,prefill", "--plot", str(tmp_path / "layers.svg")]
    assert main(["bench", "--show", str(saved), *options]) == 0
    assert re.search(r"prefill, mxfp4 by FP8 +\| 3.00 ", capsys.readouterr().out)
    drawn = (tmp_path / "layers.svg").read_text()
    assert "Llama-3-8B" in drawn and "ours:fp8, MXFP4" in drawn and "Public models" not in drawn


def test_a_worker_that_dies_fails_its_own_jobs():
    job = (cases.SETS["latency"][0], "ours:cold")
    with Worker("no_such_module", [job], {}) as worker:
        worker.wait()
        assert "No module named no_such_module" in worker.measure(job)["failure"]


def test_wide_is_a_balanced_sample_that_its_seed_decides():
    sample = cases.wide(3)
    assert sample == cases.wide(3) != cases.wide(4)
    assert len({case.label.split()[0] for case in sample}) == 16
    counts = collections.Counter((case.m, case.format) for case in sample)
    assert len(counts) == 32 and set(counts.values()) == {4}
