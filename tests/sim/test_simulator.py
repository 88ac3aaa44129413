"""The simulator's models, its checkers and its command."""

import json
import os

import pytest

from pulsecast.protocol.versions.follower import Follower
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS
from pulsecast.protocol.wire.records import Manifest
from pulsecast.sim import (
    CheckFailedError,
    ScenarioError,
    baselines,
    load_scenario,
    simulate,
)
from pulsecast.sim.loading import built_in_names
from pulsecast.sim.run_log import RunLog
from pulsecast.sim.world import World
from tests.fleet import error_line, run

SMALL = {"workers": 12, "patch_mb": 2, "model_mb": 100, "settle_s": 8}


def small(name="geo-1000", **changes):
    return simulate(
        load_scenario(name, SMALL | {k.replace("__", "."): v for k, v in changes.items()})
    )


def test_the_papers_first_figure():
    methods = simulate(load_scenario("paper-figure-1")).methods
    assert methods["full_from_origin"].origin_mbit_for_90 == pytest.approx(20_000, rel=0.02)
    assert methods["pulse_from_origin"].origin_mbit_for_90 == pytest.approx(200, rel=0.02)
    assert methods["pulse_from_origin"].gpu_use == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_a_calm_swarm_is_near_the_bound_and_spares_its_origin(seed):
    result = small(workers=30, patch_mb=30, settle_s=20, seed=seed)  # by when its links are made
    assert 1 < result.last_s / result.bound_s < 1.6
    assert result.origin_copies <= 1.3
    assert result.duplicate_bytes + result.control_bytes < 0.1 * result.payload_bytes
    assert result.usable_p50_s > result.p50_s


def test_loss_slow_start_and_small_windows_each_cost_time():
    far = {"workers": 1, "workers__regions": ["ap-south-1"], "patch_mb": 10}
    clean = small(**far).last_s
    assert small(**far, network__loss=0.001).last_s > 1.2 * clean
    assert small(**far, network__slow_start_after_idle=True).last_s > 1.2 * clean
    trips = 10 / (0.1 * (WIDE_CONNECTIONS - 1))
    assert small(**far, network__window_mb=0.1).last_s == pytest.approx(trips * 0.188, rel=0.15)


@pytest.mark.parametrize(
    ("topology", "copies"), [("star", 12), ("chain", 1), ("tree", 4), ("random", None)]
)
def test_a_forced_topology_is_kept(topology, copies):
    result = small(topology=topology)
    assert len(result.first_version) == 12
    assert copies is None or result.origin_copies == pytest.approx(copies, rel=0.05)


def test_an_edge_list():
    result = small(workers=3, topology="edges", edges=[[0, 2], [2, 1], [2, 3]])
    assert result.origin_copies == 1


@pytest.mark.parametrize("name", built_in_names())
def test_each_built_in_scenario_runs(name):
    crowd = {"faults__count": 4, "faults__at_s": -1} if name == "flash-crowd" else {}
    crowd |= {"seed_patch_mb": 0.1, "versions": 1} if name.endswith("spot") else {}
    assert small(name, workers=8, **crowd).last_s > 0


def test_a_seed_replays_exactly_whatever_the_hash_seed():
    command = ["sim", "churn", "--json", *(f"--set={k}={v}" for k, v in SMALL.items())]
    outputs = [
        run(*command, "--seed", seed, env=os.environ | {"PYTHONHASHSEED": hashing}).stdout
        for seed, hashing in ((1, "1"), (1, "2"), (2, "1"))
    ]
    assert outputs[0] == outputs[1]
    assert json.loads(outputs[0])["last_s"] != json.loads(outputs[2])["last_s"]


def test_the_checkers_can_fail(monkeypatch):
    true_bound = baselines.own_bound_s
    with monkeypatch.context() as patch, pytest.raises(CheckFailedError, match="did not sign"):
        patch.setattr(Manifest, "has_piece", lambda *_: True)
        small(topology="chain", faults=[{"kind": "liars", "share": 0.3}])
    with monkeypatch.context() as patch, pytest.raises(CheckFailedError, match="converge"):
        patch.setattr(Follower, "_start_work", lambda *_: None)
        small(workers=2)
    with monkeypatch.context() as patch, pytest.raises(CheckFailedError, match="beats the bound"):
        patch.setattr(baselines, "own_bound_s", lambda *given: 10 * true_bound(*given))
        small(workers=1, patch_mb=30)
    propagations = World(load_scenario("geo-1000", SMALL)).run_log.propagations
    (version,) = (spread.version for spread in propagations.values())
    with pytest.raises(CheckFailedError, match="went back"):
        RunLog(propagations, {1: (9, 9)}).expose(1, version, version.manifest.result, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workers = 5\npatch_md = 3", "unknown key `patch_md`; did you mean `patch_mb`"),
        ("workers = 5\nloss = 0.1", "`loss`; it belongs under network"),
        ("patch_mb = 3", "`workers` is missing"),
        ("[[workers]]\ncount = 5\nup_mbit = '200M'", r"`workers\[0\].up_mbit`: expected a number"),
        ("[workers]\ncount = 5\nregions = ['us-east1']", "did you mean `us-east-1`"),
        ("workers = 5\nstep_s = nan", "`step_s`"),
        ("workers = 5\ntopology = 'ring'", "`topology` must be one of"),
        ("workers = 2\ntopology = 'edges'\nedges = [[0, 1]]", "no path .* worker 2"),
        ("workers: 5", "not valid TOML.*line 1"),
        ("base = 'geo1000'", "did you mean `geo-1000`"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(ScenarioError, match=message):
        load_scenario(tmp_path / "s.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "s.toml").write_bytes("workers = 5\r\n".encode(encoding))
    assert load_scenario(tmp_path / "s.toml").worker_count == 5


def test_the_command_takes_sizes_from_analyze_and_writes_a_report(fleet):
    for step in range(3):
        fleet.train(step)
    analysis, page = fleet.root / "run.json", fleet.root / "report.html"
    analysis.write_text(run("analyze", fleet.run_dir, "--json").stdout)
    result = run(
        "sim", "geo-1000", "--workers", 4, "--analysis", analysis, "--json", "--report", page
    )
    found = json.loads(result.stdout)
    assert found["patch_bytes"] == json.loads(analysis.read_text())["steps"][0]["patch_bytes"]
    assert found["bound_s"] <= found["last_s"] >= found["p99_s"] >= found["p50_s"]
    assert page.read_text().count("<svg") == 3
    assert "http" not in page.read_text()
    assert "did you mean" in error_line(run("sim", "chrun"))


def test_windows_grow_to_fill_long_links():
    result = simulate(load_scenario("geo-1000", {"workers": 10}))
    assert result.last_s < 1.8 * result.bound_s
