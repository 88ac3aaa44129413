"""Finding where each of a version's tensors lives in a model, as `from_pretrained` would."""

import math
import re
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.codec.model.selection import Only, bytes_of, is_wanted, rows_of
from pulsecast.node.tensors import adapters, blueprint, modules


class Choice(NamedTuple):
    """Which of a version's tensors a model is to have."""

    only: Only = None
    takes_more: bool = True  # others too, wherever the model has room for them


class Match:
    """A live tensor for each tensor of a layout that the model has a use for.

    Raises `CheckpointError`, naming the tensor, unless all on each side are accounted for.
    """

    def __init__(
        self,
        target: Any,
        layout: Layout,
        optional: Container[str],
        choice: Choice,
        writes: bool,
    ) -> None:
        """`optional` names those of the layout that the model need not have."""
        self.tensors: dict[str, Tensor] = {}
        self.copies: list[tuple[str, Any, Any]] = []  # a name, its array, and what fills that
        self.ties: list[tuple[str, str]] = []  # apart in the version, and one in the model
        self.starts: dict[str, int] = {}  # in bytes, of the tensors of which it has only some rows
        self._layout, self._writes, (only, takes_more) = layout, writes, choice
        chosen = rows_of(only, layout) if only else layout.tensors
        self._model = modules.innermost(target) if modules.is_module(target) else None
        live = self._live_tensors(target)
        views, unused = self._find(live)
        if only:
            views = {
                name: view
                for name, view in views.items()
                if name in chosen or (takes_more and not getattr(view, "is_meta", False))
            }
            declared = modules.tied_names(self._model)
            unused = [
                name
                for name in unused
                if is_wanted(name, only)
                or declared.get(name) in views
                or (takes_more and writes and not getattr(live[name], "is_meta", False))
            ]
        ignored = _patterns(self._model, "_keys_to_ignore_on_load_unexpected", modules.OBSOLETE)
        owners: dict[object, str] = {}
        for name, spec in layout.tensors.items():
            if name in views:
                rows = rows_of(only, layout).get(name, ()) if only else ()
                tensor = self._checked(*self._cut(spec, views[name], rows, takes_more))
                owner = owners.setdefault(tensor.place if spec.size_bytes else name, name)
                if owner == name:
                    self.tensors[name] = tensor
                else:
                    self.ties.append((owner, name))
            elif (
                name in chosen
                and name not in optional
                and not (self._model and re.search(ignored, name))
            ):
                raise CheckpointError(f"this version has {name!r}, which the model lacks")
        self._account_for({name: live[name] for name in unused}, views)

    def _live_tensors(self, target: Any) -> dict[str, Any]:
        if self._model is None:
            if not isinstance(target, Mapping):
                kind = type(target).__name__
                raise CheckpointError(f"expected a torch module or a mapping, not a {kind}")
            if self._layout.tensors.keys() <= target.keys():
                return dict(target)
            return {modules.plain_name(str(name)): array for name, array in target.items()}
        if any("_fsdp_wrapped_module" in module._modules for module in target.modules()):
            raise CheckpointError(
                "FSDP holds this model's weights in parts; apply the update before wrapping it"
            )
        live = modules.live_tensors(target)
        _check_not_copies(target, live)
        is_whole = 2 * len(live.keys() & self._layout.tensors.keys()) > len(live)
        if adapters.saves_as_adapter(self._model) and not is_whole:
            live = adapters.adapter_tensors(self._model, live) | adapters.prompt_table(self._model)
            if self._writes:
                _check_not_copies(target, live)
        return live

    def _find(self, live: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The memory for each name of the layout, and the live names that nothing has claimed."""
        wanted = self._layout.tensors.keys()
        views, unused = {name: live[name] for name in wanted & live.keys()}, []
        prefix = getattr(self._model, "base_model_prefix", "")
        for name in [name for name in live if name not in views]:
            found: dict[str, Any] = {}
            if len(views) < len(wanted) and modules.is_pretrained(self._model):
                found = _converted_views(self._model, name, live[name])
                if not found.keys() <= wanted:  # it may have been saved with or without its head
                    found = {_toggled(prefix, saved): view for saved, view in found.items()}
            if found and found.keys() <= wanted - views.keys():
                views |= found
            else:
                unused.append(name)
        return views, unused

    def _cut(
        self, spec: TensorSpec, array: Any, rows: tuple[range, ...], takes_more: bool
    ) -> tuple[TensorSpec, Any]:
        """The model may have just those rows, or all."""
        has_all = tuple(getattr(array, "shape", ()))[:1] == spec.shape[:1]
        if not rows or (has_all and takes_more):
            return spec, array
        if len(rows) > 1:
            raise CheckpointError(f"the rows of {spec.name!r} are apart; apply one range at a time")
        self.starts[spec.name] = bytes_of(self._layout, spec.name, rows[0]).start
        if has_all:
            array = (array.detach() if hasattr(array, "detach") else array)[
                rows[0].start : rows[0].stop
            ]
        return spec._replace(shape=(len(rows[0]), *spec.shape[1:])), array

    def _checked(self, spec: TensorSpec, array: Any) -> Tensor:
        tensor = Tensor(spec.name, array)
        if self._writes:
            tensor.check_writable()
        if tensor.spec == spec._replace(dtype="F32") and self._is_widened(spec):
            torch = sys.modules["torch"]
            dtype = getattr(torch, DTYPES[spec.dtype].array_name)
            tensor = Tensor(spec.name, torch.empty(spec.shape, dtype=dtype, device="cpu"))
            self.copies.append((spec.name, array, tensor.array))
            if not self._writes:
                tensor.array.copy_(array.detach())
        if tensor.spec != spec:
            raise CheckpointError(
                f"{spec.name!r} is {spec.dtype} {list(spec.shape)} in this version, but "
                f"{tensor.spec.dtype} {list(tensor.spec.shape)} in the model"
            )
        return tensor

    def _is_widened(self, spec: TensorSpec) -> bool:
        """Whether the model keeps in fp32 a tensor that was saved in half precision."""
        pattern = blueprint.fp32_pattern(self._model, "F16")
        return spec.dtype in ("BF16", "F16") and bool(pattern and re.search(pattern, spec.name))

    def _account_for(self, unused: dict[str, Any], views: dict[str, Any]) -> None:
        """A live tensor that the version lacks must be tied to one that it has."""
        model, places = self._model, {Tensor(name, array).place for name, array in views.items()}
        declared, prefix = modules.tied_names(model), getattr(model, "base_model_prefix", "")
        ignored = _patterns(model, "_keys_to_ignore_on_load_missing", modules.OBSOLETE)
        for name, array in unused.items():
            if Tensor(name, array).place in places:
                continue
            owner = declared.get(name, "")
            if owner := next((n for n in (owner, _toggled(prefix, owner)) if n in views), ""):
                self.copies.append((name, array, views[owner]))  # moving or casting can untie them
            elif not re.search(ignored, name):
                is_buffer = model and any(array is buffer for buffer in model.buffers())
                advice = "; publish the module or its state_dict, which have its buffers too"
                raise CheckpointError(
                    f"the model has {name!r}, which this version lacks{advice * bool(is_buffer)}"
                )


def _patterns(model: Any, attribute: str, more: Sequence[str]) -> str:
    return "|".join([*(getattr(model, attribute, None) or ()), *more]) or "(?!)"


def _toggled(prefix: str, name: str) -> str:
    return name.removeprefix(f"{prefix}.") if name.startswith(f"{prefix}.") else f"{prefix}.{name}"


def _check_not_copies(module: Any, live: dict[str, Any]) -> None:
    """A `state_dict` hook may hand out copies, and writing to those would change nothing."""
    own = [*module.parameters(), *module.buffers()]
    known = set(map(id, own))
    if strangers := {name: tensor for name, tensor in live.items() if id(tensor) not in known}:
        storages = {t.untyped_storage().data_ptr() for t in own if not Tensor("", t).is_opaque}
        for name, tensor in strangers.items():
            Tensor(name, tensor).check_writable()
            if tensor.numel() and tensor.untyped_storage().data_ptr() not in storages:
                raise CheckpointError(
                    f"the model's state_dict has only a copy of {name!r}; pass update.weights() "
                    "to its load_state_dict instead"
                )


def _converted_views(model: Any, name: str, live: Any) -> dict[str, Any]:
    """The checkpoint tensors that make up a fused or renamed one, as views of its memory.

    Converting a tensor of element numbers shows where each checkpoint element lives.
    """
    torch = sys.modules["torch"]
    if renamed := modules.saved_shapes(model, {name: live})[1]:  # and no more than that
        return dict.fromkeys(renamed, live)
    if not live.is_contiguous():
        return {}
    numbers = torch.arange(live.numel(), dtype=torch.int32 if live.numel() < 2**31 else torch.int64)
    views = {}
    for saved, part in modules.as_saved(model, {name: numbers.view(live.shape)}).items():
        flat, shape = part.reshape(-1), tuple(part.shape)
        first, strides = int(flat[0]), _strides(flat, shape)
        last = first + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
        fits = min(strides, default=1) >= 0 and last < len(numbers)
        if not fits or not torch.equal(numbers.as_strided(shape, strides, first), part):
            raise CheckpointError(f"the model rearranges {saved!r}; load update.folder instead")
        views[saved] = live.detach().as_strided(shape, strides, live.storage_offset() + first)
    return views


def _strides(flat: Any, shape: Sequence[int]) -> list[int]:
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        int(flat[step] - flat[0]) if size > 1 else 1
        for step, size in zip(steps, shape, strict=True)
    ]
