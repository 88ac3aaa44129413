"""`pulsecast check`, as users run it."""

from tests.fleet import error_line, run
from tests.frameworks.vllm.policies import FAULTY, assert_answers_as, policy, serve, server_on


def check(fleet, server):
    return run("check", fleet.root / "start", "--vllm", server.url, timeout=600)


def test_it_passes_a_sound_engine_spares_a_driven_one_and_names_a_stale_tensor(fleet, publisher):
    model = policy("qwen3_moe")
    with server_on(model, fleet.root, *FAULTY) as server:
        done = check(fleet, server)
        assert done.returncode == 0, done.stdout + done.stderr
        lines = done.stdout.splitlines()
        assert lines[0].startswith("This will pause") and done.stdout.count("paused") == 6
        assert any("experts" in line and "in place, repacked" in line for line in lines)
        assert any("lm_head" in line and "out of reach" in line for line in lines)
        assert_answers_as(server, model)

        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        label = serve(publisher, node, model)
        assert "is driven by another node" in error_line(check(fleet, server))
        assert server.call("/weight_info")["weight_version"] == label
        node.stop()

        layer = "model.layers.1.input_layernorm"
        server.ask_workers("fault_stale_in_requests", layer=layer)
        assert f"do not reach the engine's '{layer}.weight';" in error_line(check(fleet, server))
        assert_answers_as(server, model)
