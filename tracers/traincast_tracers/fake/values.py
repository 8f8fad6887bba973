"""Fake tensors: weights, and all that is computed from them, have shapes and types but no values.

Everything else stays real, so samplers, tokenisers and masks behave as they always do. A fake tensor is an ordinary
CPU tensor over pages that are never touched and so take no memory; libraries need know nothing of it. An operation on
one is not run: its result's shape comes from torch's meta kernel. Only the places that a model picks by value, as a
router picks experts, are real again: they are spread evenly.
"""

import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from traincast_tracers.blocks import in_backward
from traincast_tracers.fake.callers import running_line
from traincast_tracers.fake.routing import CHOOSERS, FACTORIES, even_choices
from traincast_tracers.patches import Patches

if TYPE_CHECKING:
    from traincast_tracers.fake.operations import Operations

LARGE_BYTES = 2**25  # a new floating-point tensor of this size is fake from the start
SMALL_BYTES = 2**12  # a fake tensor below this gets real memory
MAX_METRIC_ELEMENTS = 2**22  # outside the model, so small an operation of unknown shape runs on stand-in values
MAX_CONSTANT_BYTES = 2**24  # a router's table of zeros is real up to this size, though it is shaped like a fake tensor
_CONSTANTS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE
_VALUE_SHAPED = ("repeat_interleave", "_pack_padded_sequence", "_ctc_loss")  # beside those that torch tags so


class NeedsValues(RuntimeError):
    """The script cannot go on without the values of a fake tensor."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def bytes(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (1 + reach) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


@dataclass(frozen=True)
class Schema:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    returns: int
    moves_no_data: bool
    is_factory: bool
    is_collective: bool
    shaped_by_values: bool


@cache
def schema_of(operator: Any) -> Schema:
    schema, name = operator._schema, operator._schema.name.partition("::")[2]
    arguments = tuple(each.name for each in schema.arguments)
    return Schema(
        name,
        arguments,
        tuple(each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write),
        len(schema.returns),
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or name in ("_unsafe_view", "set_", "is_same_size", "is_pinned", "wait_tensor", "_wrap_tensor_autograd")
        or name.startswith("unsafe_split"),
        "device" in arguments and "dtype" in arguments and name != "_to_copy",
        "c10d" in operator.namespace,
        torch.Tag.dynamic_output_shape in operator.tags or name in _VALUE_SHAPED,
    )


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += tensors_in(item)
    return found


def _key(value: Any) -> Any:
    """Return what of an argument decides a result's layout, in a form that can be hashed."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return (type(value), value) if isinstance(value, (int, float)) else str(value)


def _mark(tensor: Tensor, name: str) -> Any:
    return getattr(tensor.untyped_storage(), name, None) if tensor.layout == torch.strided else None


def _set_mark(tensor: Tensor, name: str, value: object) -> None:
    if tensor.layout == torch.strided:
        vars(tensor.untyped_storage())[name] = value


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(item, kind, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(item, kind, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if schema_of(func).name == "_grouped_mm" and args[0].dtype == torch.float32:  # CUDA takes it; the meta kernel won't
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).float()
    return func(*args, **kwargs)


class FakeTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observer: Operations | None = None
        self.any_made = False
        self.modules: list[Module] = []  # whose forward is running, the outermost first
        self.reads: dict[str, Module] = {}  # lines inside the model that were given a stand-in value, and their modules
        self.routers: dict[str, None] = {}  # lines whose evenly spread choices decided what work was done
        self._token = object()
        self._shapes: dict[Any, Any] = {}

    def install(self, patches: Patches) -> None:
        create = Parameter.__new__

        def parameter(kind: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
            if type(data) is Tensor and self._has_storage(data) and data.numel() > 1 and not self.is_fake(data):
                with torch._C._DisableTorchDispatch():
                    data = self._allocate(Layout.of(data))
            return create(kind, data, requires_grad)

        def resize(original: Callable[..., Any], storage: Any, size: int) -> Any:  # as FSDP frees its buffers
            return storage if self.is_fake_storage(storage) else original(storage, size)

        def before(module: Module, _args: Any) -> None:
            self.modules.append(module)
            for own in module._parameters.values():
                if own is not None:
                    self._make_fake(own)

        def after(*_: Any) -> None:
            del self.modules[-1:]

        patches.put(Parameter, "__new__", staticmethod(parameter))
        patches.around(torch.UntypedStorage, "resize_", resize)
        patches.keep(torch.nn.modules.module.register_module_forward_pre_hook(before))
        patches.keep(torch.nn.modules.module.register_module_forward_hook(after, always_call=True))

    @staticmethod
    def _has_storage(tensor: Tensor) -> bool:
        plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        return plain and tensor.is_cpu and tensor.layout == torch.strided

    def is_fake(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return self._has_storage(tensor) and self.is_fake_storage(tensor.untyped_storage())

    def like(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a fake one in its place if it is real and large, so that nothing is computed on it."""
        if tensor.requires_grad or self.is_fake(tensor) or tensor.numel() < SMALL_BYTES:
            return tensor
        with torch._C._DisableTorchDispatch():
            return self._allocate(Layout.of(tensor))

    def run_kernel(self, name: str, tensors: list[Tensor], written: Sequence[Tensor] = ()) -> None:
        """Pretend to run a kernel that torch does not know. It may write any tensor but a real one of whole numbers."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for tensor in tensors:
                if not self.is_fake(tensor) and _mark(tensor, "_blank"):
                    tensor.detach().fill_(int(tensor.is_floating_point()))
                if tensor.is_floating_point() or _mark(tensor, "_blank"):
                    self._make_fake(tensor)
            if self.observer:
                self.observer.record_kernel(name, tensors, written)

    def is_fake_storage(self, storage: Any) -> bool:
        return getattr(storage, "_fake", None) is self._token

    def _make_fake(self, tensor: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if self._has_storage(tensor):
                vars(tensor.untyped_storage())["_fake"], self.any_made = self._token, True

    def _allocate(self, layout: Layout, stand_in: bool | float = 0) -> Tensor:
        if layout.bytes < SMALL_BYTES:
            tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
            tensor.fill_(1 if layout.dtype.is_floating_point else stand_in)
        else:
            pages = mmap.mmap(-1, layout.bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
            tensor = FACTORIES.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.strides)
        self._make_fake(tensor)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # torch's own, with which DTensor plans
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor, say, which comes back as operations on plain tensors
        if torch.is_inference_mode_enabled():  # autograd, which takes composite operators apart, is then skipped
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        with torch._C.DisableTorchFunction():
            if schema.moves_no_data:
                return args[0] if schema.name == "wait_tensor" and self.is_fake(args[0]) else func(*args, **kwargs)
            if func.namespace == "profiler":
                if self.observer:
                    self.observer.note_range(args[0] if "enter" in schema.name else None)
                return func(*args, **kwargs)
            result = self._run(func, args, kwargs)
            if self.observer:
                self.observer.record(func, args, kwargs, result)
            return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, inputs = schema_of(func), tensors_in((args, kwargs))
        if schema.shaped_by_values or schema.name in ("_local_scalar_dense", "_grouped_mm"):
            self.note_use(inputs)
        if not any(map(self.is_fake, inputs)):
            large = schema.is_factory and not schema.written and self._is_large(func, args, kwargs)
            return self._pretend(func, args, kwargs) if large else self._for_real(func, args, kwargs, inputs)
        if any(each.is_meta for each in inputs) or kwargs.get("device") == torch.device("meta"):
            return func(*_mapped(args, Tensor, lambda each: Layout.of(each).on_meta()), **kwargs)
        if schema.name == "_local_scalar_dense":
            self.note_read()
            return func(*args)
        if schema.name in ("equal", "allclose"):
            return bool(args[0].data_ptr() == args[1].data_ptr())
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs)
        if schema.shaped_by_values:
            return self._shaped_by_values(func, args, kwargs, inputs)
        if self.modules and schema.name in CHOOSERS and args[0].is_floating_point():
            return self._chosen(func, args, kwargs)
        if self.modules and schema.name in _CONSTANTS and self._infer(func, args, kwargs).bytes <= MAX_CONSTANT_BYTES:
            return func(*args, **kwargs)
        if all(each.numel() <= 1 for each in inputs) and not (schema.is_factory or schema.is_collective):
            return self._on_stand_ins(func, args, kwargs)  # so that a loss is finite, and its exponential too
        return self._pretend(func, args, kwargs)

    def _for_real(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if schema_of(func).name == "histc" and not args[0].is_floating_point():  # only CUDA counts whole numbers
            result = func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        router = next(filter(None, (_mark(each, "_router") for each in inputs)), None) if self.modules else None
        for tensor in tensors_in(result):
            _set_mark(tensor, "_blank", "empty" in schema_of(func).name)
            if router:
                _set_mark(tensor, "_router", router)
        return result

    def _chosen(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, schema = self._pretend(func, args, kwargs), schema_of(func)
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        if schema.written or (even := even_choices(schema.name, given, args[0], tensors_in(result)[-1])) is None:
            return result
        _set_mark(even, "_router", running_line(paths=False))
        return even if isinstance(result, Tensor) else (result[0], even)

    def note_read(self) -> None:
        if self.modules and self.observer:
            self.reads.setdefault(running_line(paths=False), self.modules[-1])

    def note_use(self, tensors: list[Tensor]) -> None:
        """Call where the values of these tensors decide what work is done."""
        with torch._C.DisableTorchFunction():
            lines = [_mark(each, "_router") for each in tensors if self._has_storage(each) and not self.is_fake(each)]
        self.routers |= dict.fromkeys(filter(None, lines))

    def _is_large(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if any(each.is_meta for each in tensors_in(args)) and not kwargs.get("device"):
            return False
        if (kwargs.get("device") or torch.device("cpu")).type != "cpu" or kwargs.get("layout") == torch.sparse_coo:
            return False
        try:
            result = self._infer(func, args, kwargs)
        except (NotImplementedError, RuntimeError):  # the real kernel will say what is wrong
            return False
        return isinstance(result, Layout) and result.dtype.is_floating_point and result.bytes >= LARGE_BYTES

    def _infer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result with a Layout for each tensor. Layers repeat, so answers are kept."""
        if (key := (func, _key(args), _key(tuple(kwargs.items())))) not in self._shapes:
            given = _mapped((args, {k: v for k, v in kwargs.items() if k != "generator"}), Tensor, Layout.of)
            positional, named = _mapped(given, Layout, Layout.on_meta)
            if "generator" in kwargs:
                named["generator"] = None
            if "device" in schema_of(func).arguments:
                named["device"] = "meta"
            self._shapes[key] = _mapped(_on_meta(func, positional, named), Tensor, Layout.of)
        return self._shapes[key]

    def _written(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        schema = schema_of(func)
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        written = [given.get(name) for name in schema.written]
        # A loss scaler's flag and scale keep their values, so it sees no overflow.
        for tensor in tensors_in(written if not schema.name.startswith("_amp_") else ()):
            self._make_fake(tensor)
        return written

    def _pretend(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, written = schema_of(func), self._written(func, args, kwargs)
        if written and not schema.returns:
            return None
        if written and schema.name.endswith("_") and schema.returns == 1:
            return written[0]
        try:
            layouts = self._infer(func, args, kwargs)
        except NotImplementedError:
            raise NeedsValues(f"{running_line()}: {func} cannot tell its result's shape without running") from None
        if not written or len(written) != schema.returns:
            return _mapped(layouts, Layout, lambda each: self._allocate(each, stand_in=schema.name == "all"))
        for tensor, layout in zip(written, [layouts] if schema.returns == 1 else layouts, strict=True):
            if tuple(tensor.shape) != layout.shape:  # an `out` argument, which the operation resizes
                tensor.set_(self._allocate(layout))
        return written[0] if schema.returns == 1 else tuple(written)

    def _on_stand_ins(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if schema_of(func).name.endswith("_backward") or in_backward():  # a scalar's gradient may be large
            return self._pretend(func, args, kwargs)
        self._written(func, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            self._make_fake(tensor)
        return result

    def _shaped_by_values(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        name = schema_of(func).name
        if name == "index":
            masks = [each for each in tensors_in(args[1]) if each.dtype in (torch.bool, torch.uint8)]
            if not any(map(self.is_fake, masks)):
                parts = [each.nonzero().unbind(1) if any(each is m for m in masks) else [each] for each in args[1]]
                return self._pretend(func, (args[0], [index for part in parts for index in part]), kwargs)
        elif name == "masked_select" and not self.is_fake(args[1]):
            count = int(args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum())
            return self._allocate(Layout((count,), (1,), args[0].dtype))
        elif kwargs.get("output_size") is not None:
            return self._pretend(func, args, kwargs)
        trained = self.modules or any(each.requires_grad for each in inputs)
        if not trained and all(each.numel() <= MAX_METRIC_ELEMENTS for each in inputs):
            return self._on_stand_ins(func, args, kwargs)
        raise NeedsValues(f"{running_line()}: the shape of what {name} returns depends on data that the model computes")

    def _collective(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The fake process group would copy the data, so it is given empty tensors."""
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def emptied(tensor: Tensor) -> Tensor:
            self._make_fake(tensor)
            empty = tensor.new_empty(0)
            originals[id(empty)] = tensor, empty
            return empty

        result = func(*_mapped(args, Tensor, emptied), **kwargs)
        return _mapped(result, Tensor, lambda each: originals.get(id(each), (each,))[0])
