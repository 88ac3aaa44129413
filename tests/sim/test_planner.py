"""What the simulator says of the whole way to usable weights, and the rates that it uses."""

import json
import tomllib

import pytest

from pulsecast.sim import load_scenario, simulate
from pulsecast.sim.calibration import as_toml
from tests.fleet import error_line, run

RATES = {"hand_over_mb_s": 3600, "encode_mb_s": 5400, "apply_mb_s": 5400, "code_mb_s": 5.5}
SMALL = {"workers": 4, "settle_s": 5, "machine.serial_share": 0.13}
SMALL |= {f"machine.{name}": rate for name, rate in RATES.items()}


def plan(name="datacentre", **changes):
    return simulate(
        load_scenario(name, SMALL | {k.replace("__", "."): v for k, v in changes.items()})
    )


def alone_s(result):
    return {stage.name: stage.alone_s for stage in result.stages}


@pytest.mark.parametrize("overlap", [False, True])
def test_the_stages_add_up_to_publish_to_usable(overlap):
    result = plan(overlap=overlap, versions=2)
    assert sum(stage.adds_s for stage in result.stages) == pytest.approx(result.usable_last_s)
    assert all(0 <= stage.adds_s <= stage.alone_s + 0.1 for stage in result.stages)
    assert result.usable_gpu_use == pytest.approx(50 / (50 + result.usable_last_s))


def test_a_fast_network_does_not_pass_for_a_fast_fleet():
    result = plan()
    assert result.gpu_use > 0.99
    assert result.usable_gpu_use < 0.75


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("changes", "bottleneck"),
    [
        ({"machine__hand_over_mb_s": 100}, "hand-over"),
        ({"origin__cores": 1}, "encoding"),
        ({"workers__down_mbit": 10}, "delivery"),
        ({"workers__cores": 1}, "applying"),
    ],
)
def test_the_bottleneck_is_named(changes, bottleneck, overlap):
    assert plan(overlap=overlap, **changes).bottleneck == bottleneck


def test_cores_and_ranks_divide_only_what_can_be_divided():
    two = alone_s(plan())
    many = alone_s(plan(workers__cores=10_000, origin__ranks=8, tensors=5000))
    assert many["applying"] == pytest.approx(two["applying"] * 0.13 / 0.565, rel=0.01)
    assert many["encoding"] == pytest.approx(two["encoding"] * 1.18 / 8)
    assert many["hand-over"] == pytest.approx(two["hand-over"] * 1.18 / 8 + 3)


def test_only_traffic_between_sites_is_paid_for():
    assert plan(network__usd_per_gb=0.1).usd_per_version == 0
    result = plan("thin-links", workers=8, settle_s=10, network__usd_per_gb=0.1)
    assert result.usd_per_version == pytest.approx(4 * 0.03 * 0.1, rel=0.15)


def test_a_projection_says_so_and_the_table_leads_with_usable():
    lines = run("sim", "70b", "--workers", 3, "--set", "settle_s=5").stdout.splitlines()
    assert lines[2].startswith("publish to usable")
    assert any(line.startswith("A PROJECTION") and "5 Gbit/s" in line for line in lines[:8])


def test_a_machine_is_measured_and_its_rates_are_used(tmp_path):
    rates = tmp_path / "mine.toml"
    run("calibrate", "-o", rates, "--disk", tmp_path, "--threads", 2)
    machine = tomllib.loads(rates.read_text())["machine"]
    assert min(rate for key, rate in machine.items() if key != "serial_share") > 0
    assert list(tmp_path.iterdir()) == [rates]

    command = "sim", "paper-figure-1", "--machine", rates
    stages = json.loads(run(*command, "--json").stdout)["stages"]
    assert stages[0]["alone_s"] == pytest.approx(14_000 / machine["hand_over_mb_s"])
    rates.write_text("workers = 3")
    assert "no [machine] table" in error_line(run(*command))
    rates.unlink()
    assert "calibrate -o" in error_line(run(*command))
    assert "must be a folder" in error_line(run("calibrate", "--disk", rates))


@pytest.mark.parametrize(("serial_share", "is_doubted"), [(0.3, False), (1.0, True)])
def test_rates_that_gained_nothing_from_more_cores_carry_a_warning(serial_share, is_doubted):
    text = as_toml({"serial_share": serial_share}, threads=2)
    assert ("measure again when it is idle" in text) == is_doubted
    assert tomllib.loads(text) == {"machine": {"serial_share": serial_share}}
