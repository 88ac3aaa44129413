import pytest
import torch

from pulsecast.codec.model.arrays import Tensor


@pytest.fixture(params=["as if elsewhere", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    real = Tensor.__init__

    def out_of_reach(self, name, array):
        real(self, name, array)
        self.is_direct &= not self.is_torch

    monkeypatch.setattr(Tensor, "__init__", out_of_reach)
    return "cpu"
