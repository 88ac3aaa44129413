"""What is in deploy/ is valid, and its commands run. No cluster, and no Docker, is involved."""

import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from pulsecast.cli.needs import needs
from pulsecast.protocol import RELEASE
from tests.fleet import LOOPBACK, Process, free_port, run
from tests.models import files_of

DEPLOY = Path(__file__).parent.parent / "deploy"
MANIFESTS = {p.stem: [*yaml.safe_load_all(p.read_text())] for p in DEPLOY.glob("kubernetes/*")}


@pytest.mark.parametrize("name", sorted(MANIFESTS))
def test_manifests_fit_the_schema(name):
    for resource in MANIFESTS[name]:
        assert kubernetes_validate.validate(resource, "1.33", strict=True)


def start(fleet, name, ports):
    """That manifest's pulsecast container, with its mounts and ports moved to where they are."""
    (pod,) = [r["spec"]["template"]["spec"] for r in MANIFESTS[name] if "template" in r["spec"]]
    (container,) = [each for each in pod["containers"] if each["name"] == "pulsecast"]
    assert container["image"] == f"pulsecast:{RELEASE}"
    places = {
        "/state": fleet.root / name,
        "/checkpoints": fleet.run_dir,
        "/secrets": fleet.root / "keys",
    }
    moved = {mount["mountPath"]: places[mount["mountPath"]] for mount in container["volumeMounts"]}
    moved |= {str(port["containerPort"]): ports[port["name"]] for port in container["ports"]}
    moved |= {
        "0.0.0.0": "127.0.0.1",
        "pulsecast-publisher": "localhost",
        ":8000": f":{free_port()}",
    }
    pattern = re.compile("|".join(map(re.escape, moved)))
    args = [pattern.sub(lambda found: str(moved[found[0]]), arg) for arg in container["args"]]
    fleet.processes.append(process := Process(places["/state"], args))

    def probe(kind):
        get = container[f"{kind}Probe"]["httpGet"]
        try:
            return urllib.request.urlopen(
                f"http://127.0.0.1:{ports[get['port']]}{get['path']}"
            ).status
        except OSError as error:
            return getattr(error, "code", None)

    process.until(lambda: probe("startup") == probe("liveness") == 200)
    return process, probe


def test_the_containers_commands_make_a_swarm_and_answer_their_probes(fleet):
    ports = {name: {"swarm": free_port(), "metrics": free_port()} for name in MANIFESTS}
    address = f"/dns/localhost/tcp/{ports['publisher']['swarm']}"
    run("init", "--dir", fleet.root / "keys", "--announce", address, "--listen", LOOPBACK)
    start(fleet, "publisher", ports["publisher"])
    node, probe = start(fleet, "each-host", ports["each-host"])
    sidecar, probe_sidecar = start(fleet, "beside-vllm", ports["beside-vllm"])
    assert probe("readiness") == 503
    fleet.train(1)
    fleet.holds(node, 1)
    node.until(lambda: probe("readiness") == 200)
    sidecar.until(lambda: sidecar.status.step == 1)
    assert probe_sidecar("readiness") == 503  # since no vLLM is there


def test_the_slurm_script_with_a_stand_in_for_srun(fleet):
    (srun := fleet.root / "srun").write_text(
        '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec "$@"\n'
    )
    srun.chmod(0o755)
    saved, state = fleet.train(1), fleet.root / "state"
    job = {"JOB_ID": os.getpid(), "JOB_NUM_NODES": 2, "CPUS_ON_NODE": 2}
    given = {f"SLURM_{name}": str(value) for name, value in job.items()}
    given |= {"SLURMD_NODENAME": "first", "STATE": str(state), "LISTEN": "127.0.0.1"}
    given["PATH"] = os.pathsep.join(
        map(str, (fleet.root, Path(sys.executable).parent, os.environ["PATH"]))
    )
    trainer = ["pulsecast", "wait", "--dir", state / "node", "--timeout", 100]
    done = run(
        fleet.run_dir, *trainer, command=["bash", DEPLOY / "slurm.sbatch"], env=os.environ | given
    )
    assert done.returncode == 0, done.stderr
    assert files_of(state / "node/current") == files_of(saved)
    assert sorted(path.name for path in fleet.run_dir.iterdir()) == ["step_0001", "timeline.html"]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="no shellcheck")
def test_the_slurm_script_passes_shellcheck():
    subprocess.run(["shellcheck", DEPLOY / "slurm.sbatch"], check=True)


def test_the_list_of_needs_has_none_of_libp2ps_awkward_pins():
    plain = needs()
    assert {"noiseprotocol>=0.3.0", "protobuf>=6.32.1", "numba>=0.65"} <= set(plain)
    assert not [n for n in plain if n.startswith(("libp2p", "fastecdsa", "torch")) or "==" in n]
    assert set(needs(["mirror"])) - set(plain) == {"boto3>=1.34", "obstore>=0.12"}
