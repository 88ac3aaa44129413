"""The example for Ray, in the environment that has verl."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("verl")

from tests.fleet import LOOPBACK
from tests.frameworks.test_verl import cluster  # noqa: F401


@pytest.mark.usefixtures("cluster")
def test_a_publication_passes_between_actors(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/ray_actors.py")
    assert example["main"](str(tmp_path), listen=LOOPBACK) == [[step] * 2 for step in range(3)]
