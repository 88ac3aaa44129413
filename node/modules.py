"""Live torch modules, under the names that their checkpoints use."""

import re
import sys
from typing import Any

_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def unwrap(module: Any) -> Any:
    """The model inside DDP, DataParallel and `torch.compile`."""
    torch = sys.modules["torch"]
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def checkpoint_tensors(module: Any) -> dict[str, Any]:
    return {_WRAPPERS.sub("", name): tensor for name, tensor in unwrap(module).state_dict().items()}


def side_files(module: Any) -> dict[str, bytes]:
    config: Any = getattr(unwrap(module), "config", None)
    return (
        {"config.json": config.to_json_string().encode()}
        if hasattr(config, "to_json_string")
        else {}
    )
