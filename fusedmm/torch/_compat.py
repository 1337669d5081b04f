"""Every private name of PyTorch's that fusedmm uses, so that a new version has one place to break.

A name that this version lacks is listed in `MISSING`, and then no layer is fused. Its stand-by
gives the answer for an ordinary eager call, so the functions of `fusedmm.torch` go on working.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo import utils as dynamo_utils
from torch._higher_order_ops import wrap as higher_order_wrappers
from torch.autograd import forward_ad

_Tensor = TypeVar("_Tensor", bound=Tensor)

MISSING: list[str] = []


def _private(path: str, otherwise: Any = None) -> Any:
    """Return the attribute of `torch` at this dotted path, or note that it is missing."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return otherwise


# The state of this thread

Context = Callable[[], AbstractContextManager[Any]]
no_torch_function: Context = _private("_C.DisableTorchFunction", contextlib.nullcontext)
no_subclass_function: Context = _private("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
no_transforms: Context = _private("_C._DisableFuncTorch", contextlib.nullcontext)
has_transforms: Callable[[], bool] = _private("_C._are_functorch_transforms_active", bool)
dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", int)
is_forward_ad_enabled: Callable[[], bool] = _private("_C._is_fwd_grad_enabled", lambda: True)
_graph_task: Callable[[], int] = _private("_C._current_graph_task_id", lambda: -1)
_private("autograd.forward_ad._current_level")
_will_execute = _private("_C._will_engine_execute_node", lambda node: True)
# This came with PyTorch 2.8. Before that, a checkpoint within a message goes unnoticed.
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def forward_ad_level() -> int:
    """Return the level of forward-mode differentiation, which is -1 outside it."""
    return getattr(forward_ad, "_current_level", -1)


def is_in_backward() -> bool:
    """Return whether autograd is running a backward pass on this thread."""
    return _graph_task() >= 0


def will_run(step: object) -> bool:
    """Return whether the running backward pass needs the gradient that goes to this node."""
    try:
        return bool(_will_execute(step))
    except RuntimeError:  # for a leaf that ``autograd.grad`` was asked for
        return True


def is_in_function() -> bool:
    """Return whether this thread is in the ``forward`` of an ``autograd.Function``."""
    return not (is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def saving_hooks() -> object:
    """Return the hooks that pack saved tensors, as a checkpoint's do, or None."""
    return _top_hooks(False)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_graph() -> bool:
    """Return whether the running ``torch.compile`` allows a break in its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))


# Tensors

is_transformed: Callable[[Tensor], bool] = _private(
    "_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False
)
is_batched_gradient: Callable[[Tensor], bool] = _private(
    "_C._functorch.is_legacy_batchedtensor", lambda tensor: False
)
make_wrapper: Callable[..., Any] = _private("Tensor._make_wrapper_subclass")
forbid_address: Callable[[Tensor], None] = _private("_C._set_throw_on_mutable_data_ptr")
reference_count: Callable[[Tensor], int] = _private("Tensor._use_count")
_fix_weakref = getattr(Tensor, "_fix_weakref", lambda tensor: None)
set_backward_hooks = _private("_C.TensorBase._backward_hooks.__set__")
assert_on_device: Callable[[Tensor, str], None] = _private("_assert_async", lambda *check: None)
for _attribute in ("_version", "_base", "_nnz", "_values"):
    _private(f"Tensor.{_attribute}")


def version(tensor: Tensor) -> int:
    """Return the count of the tensor's changes in place, or 0 if inference mode kept none."""
    return 0 if tensor.is_inference() else tensor._version


def referent(reference: "weakref.ref[_Tensor]") -> _Tensor | None:
    """Return the tensor behind a weak reference, if it lives.

    One that only C++ holds must be handed back to Python first, or older versions free it twice.
    """
    tensor = reference()
    if tensor is not None:
        _fix_weakref(tensor)
    return tensor


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that a view was taken of, and any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return whether ``register_hook`` or ``retain_grad`` has been called on the tensor."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def stored_count(sparse: Tensor) -> int:
    """Return the number of a sparse tensor's stored entries, duplicates included."""
    return sparse._nnz()


def uncoalesced_values(coo: Tensor) -> Tensor:
    """Return the values of a COO tensor as they are stored."""
    return coo._values()


# Functions and modules

builtins = _private("_C._VariableFunctions", torch)  # PyG wraps some of torch's own names
BatchNorm: type = _private("nn.modules.batchnorm._BatchNorm", torch.nn.BatchNorm1d)
_schemas = _private("_C._jit_get_schemas_for_operator", lambda name: [])
_HOOKS = [f"_{step}{when}_hooks" for step in ("forward", "backward") for when in ("_pre", "")]
_GLOBAL_HOOKS = [_private(f"nn.modules.module._global{name}", {}) for name in _HOOKS]


@functools.lru_cache(maxsize=1024)
def overloads_of(name: str) -> list[Iterable[Any]]:
    """Return the parameters of each overload of an ATen operator, with their names and defaults."""
    return [schema.arguments for schema in _schemas(f"aten::{name}")]


def has_global_hooks() -> bool:
    """Return whether a hook runs on the calls of every module."""
    return any(_GLOBAL_HOOKS)


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether a hook of the module's own runs on its calls."""
    return any([getattr(module, name, True) for name in _HOOKS])  # noqa: C419  (for torch.compile)


def detach_children(module: torch.nn.Module) -> None:
    """Give a shallow copy of a module a table of submodules of its own."""
    module._modules = module._modules.copy()


# Dynamo's subgraphs

# ``wrap_subgraph(wrapper, body, *arguments)`` has Dynamo record `body`, and calls ``wrapper(body)``
# in its place. Versions that lack it, such as 2.6, break the graph at an edge function.
wrap_subgraph: Any = getattr(higher_order_wrappers, "dynamo_bypassing_wrapper", None)
with_side_effects: Any = getattr(
    dynamo_utils, "_disable_side_effect_safety_checks_for_current_subtracer", None
)


def numpy_call(target: object) -> Callable[..., Any] | None:
    """Return NumPy's own function, method or operator for a node that Dynamo made of one."""
    from torch._dynamo.variables.misc import get_tnp_to_np_map

    target = getattr(target, "__wrapped__", target)
    if isinstance(target, dynamo_utils.numpy_to_tensor_wrapper):
        originals: dict[Any, Callable[..., Any]] = get_tnp_to_np_map()  # type: ignore[assignment]
        return originals.get(target.f, target.f)
    if isinstance(target, dynamo_utils.numpy_method_wrapper):
        return lambda array, *given, **named: getattr(array, target.method)(*given, **named)
    if isinstance(target, dynamo_utils.numpy_operator_wrapper):
        return target.op
    return getattr if target is dynamo_utils.numpy_attr_wrapper else None


def recording_subgraph() -> tuple[torch.fx.Graph, list[torch.fx.Node]]:
    """Return the subgraph that Dynamo is recording, and its nodes that stand for NumPy arrays."""
    from torch._dynamo.source import NumpyTensorSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def is_array(node: torch.fx.Node) -> bool:
        source = getattr(node.meta.get("grapharg"), "source", None)
        return isinstance(source, NumpyTensorSource) or numpy_call(node.target) is not None

    tracer = InstructionTranslator.current_tx().output.current_tracer
    lifted = [inner.node for outer, inner in tracer.lifted_freevars.items() if is_array(outer.node)]
    return tracer.graph, [*lifted, *filter(is_array, tracer.graph.nodes)]


def wrap_numpy_calls(graph: torch.fx.Graph, decorator: Callable[[Any], Any]) -> None:
    """Decorate each of NumPy's calls that Dynamo goes on to record in this one subgraph."""

    def create_node(op: str, target: Any, *given: Any, **named: Any) -> torch.fx.Node:
        target = decorator(target) if numpy_call(target) else target
        return torch.fx.Graph.create_node(graph, op, target, *given, **named)

    vars(graph)["create_node"] = create_node


def stop_wrapping_calls(graph: torch.fx.Graph) -> None:
    """Undo `wrap_numpy_calls` for the nodes that are still to come."""
    vars(graph).pop("create_node", None)


def example_values(graph: torch.fx.Graph) -> dict[torch.fx.Node, Any]:
    """Return the fake tensor or symbolic number that Dynamo found for each node so far."""
    return {n: n.meta["example_value"] for n in graph.nodes if "example_value" in n.meta}


# Dynamo's graphs

FakeTensor: type = _private("_subclasses.FakeTensor", Tensor)
SkipFrame: type[Exception] = _private("_dynamo.exc.SkipFrame", RuntimeError)  # runs it eagerly


def expression_of(number: torch.SymInt | torch.SymFloat) -> Any:
    """Return the SymPy expression behind a symbolic number, without adding a guard."""
    return number.node.expr


def storage_id(tensor: Tensor) -> int:
    """Return a number that all the views of a tensor's memory share, even if that is fake."""
    return int(tensor.untyped_storage()._cdata)


def is_data_read(function: object) -> bool:
    """Return whether this is the call that Dynamo records for ``tensor.data``."""
    return getattr(function, "__name__", "") == "_get_data_attr"


def is_compiled(model: object) -> bool:
    """Return whether ``torch.compile`` has wrapped this module or function."""
    has_own_call = getattr(model, "_compiled_call_impl", None) is not None
    return has_own_call or hasattr(model, "_torchdynamo_orig_callable")
