"""Real gloo ranks, each a process that runs the functions which a test gives it."""

import multiprocessing
import os
import traceback
from multiprocessing import forkserver

import pytest

LIMIT_S = 120
_CONTEXT = multiprocessing.get_context("forkserver")
forkserver.set_forkserver_preload(  # which would take each rank many seconds
    [
        "pulsecast.codec.kernels.entropy",
        "pulsecast.node.net.p2p.host",
        "pulsecast.node.tensors.read.quantize.schemes",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
        "tests.node.publish.sharded.test_failures",
    ]
)


def _main(work, rank, count, meeting, arguments, answers):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=count)
    try:
        answers.send((True, work(rank, *arguments)))
    except BaseException:
        answers.send((False, traceback.format_exc()))


def on_ranks(count, tmp_path, work, *arguments):
    """What `work(rank, *arguments)` returns on each; None for a rank that died."""
    meeting, processes, pipes = tmp_path / f"meeting-{os.urandom(4).hex()}", [], []
    try:
        for rank in range(count):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            given = work, rank, count, meeting, arguments, theirs
            processes.append(_CONTEXT.Process(target=_main, args=given))
            processes[-1].start()
            pipes.append(ours)
            theirs.close()
        answers = [_answer(pipe) for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    if failures := [
        f"rank {r}: {text}" for r, (is_well, text) in enumerate(answers) if not is_well
    ]:
        pytest.fail("\n".join(failures), pytrace=False)
    return [answer for _, answer in answers]


def _answer(pipe):
    try:
        return pipe.recv() if pipe.poll(LIMIT_S) else (False, "it hangs")
    except EOFError:
        return True, None
