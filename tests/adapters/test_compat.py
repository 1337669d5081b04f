"""Each private name of PyTorch's that fusedmm uses exists, and means what fusedmm takes it to."""

import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fusedmm
from fusedmm.torch import _compat


def test_no_name_is_missing():
    assert _compat.MISSING == []


def test_no_other_module_names_a_private_part_of_torch():
    package = Path(fusedmm.__file__).parent
    users = [
        p.name
        for p in package.rglob("*.py")
        if re.search(r"\btorch\._[A-Za-z]", re.sub(r"fusedmm\.torch", "", p.read_text("utf-8")))
    ]
    assert users == ["_compat.py"]


def test_a_missing_name_stops_fusing_and_is_reported(monkeypatch):
    pyg = pytest.importorskip("torch_geometric.nn")
    import fusedmm.pyg

    monkeypatch.setattr(_compat, "MISSING", [])
    assert _compat._private("_C.gone", "stand-by") == "stand-by"
    layer, x, graph = pyg.SAGEConv(4, 3), torch.randn(9, 4), torch.randint(9, (2, 40))
    wanted = layer(x, graph)
    assert torch.equal(fusedmm.pyg.fuse(layer, force=True)(x, graph), wanted)
    assert fusedmm.pyg.report(layer)[0][1:] == (
        False,
        "this PyTorch has no torch._C.gone; upgrade fusedmm",
    )


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.calls += 1
        return function(*arguments, **(options or {}))


def test_no_torch_function():
    x = torch.ones(2)
    with Counting() as mode:
        with _compat.no_torch_function():
            x + 1
        x + 1
    assert mode.calls == 1


def test_no_subclass_function():
    x = torch.ones(2).as_subclass(type("Own", (torch.Tensor,), {}))
    with _compat.no_subclass_function():
        assert type(x + 1) is torch.Tensor


def test_transforms():
    seen = []

    def look(x):
        with _compat.no_transforms():
            plain = torch.ones(1) + 1
        seen.extend([_compat.has_transforms(), *map(_compat.is_transformed, (x, plain))])
        return x.sum()

    torch.func.grad(look)(torch.ones(2))
    assert seen == [True, True, False]
    assert not _compat.has_transforms()


def test_dispatch_modes():
    with TorchDispatchMode():
        assert _compat.dispatch_modes() == 1
    assert _compat.dispatch_modes() == 0


def test_forward_ad_level():
    with forward_ad.dual_level():
        assert _compat.forward_ad_level() == 0
    assert _compat.forward_ad_level() == -1


def test_the_passes_of_an_autograd_function():
    seen = []

    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((_compat.is_in_function(), _compat.is_in_backward()))
            return x * 1

        @staticmethod
        def backward(ctx, G):
            seen.append((_compat.is_in_backward(), _compat.is_batched_gradient(G)))
            return G

    x = torch.ones(2, requires_grad=True)
    torch.autograd.grad(Looking.apply(x), x, torch.eye(2), is_grads_batched=True)
    assert seen == [(True, False), (True, True)]
    with torch.inference_mode():
        assert not _compat.is_in_function()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="PyTorch does not show its saving hooks")
def test_saving_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert _compat.saving_hooks() is not None
    assert _compat.saving_hooks() is None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_may_break_graph(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: x * _compat.may_break_graph(), fullgraph=fullgraph, backend="eager"
    )
    assert compiled(torch.ones(1)).item() == (not fullgraph)


def test_a_wrapper_has_a_shape_and_one_reference():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            return NotImplemented

    wrapper = _compat.make_wrapper(Wrapper, (3, 2), dtype=torch.float64)
    assert (wrapper.shape, wrapper.dtype) == ((3, 2), torch.float64)
    assert _compat.reference_count(wrapper) == 1
    _compat.forbid_address(wrapper)
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()


def test_a_tensor_that_only_autograd_holds_can_be_looked_at():
    x = torch.ones(2, requires_grad=True)
    saved = x + 1
    reference, total = weakref.ref(saved), saved.square().sum()
    del saved
    assert [_compat.referent(reference).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert torch.autograd.grad(total, x)[0].tolist() == [4, 4]


def test_versions_views_and_hooks():
    x = torch.ones(4, requires_grad=True) * 1
    assert _compat.base_of(x[1:]) is x is _compat.base_of(x)
    assert [_compat.version(x), _compat.version(x.add_(1))] == [0, 1]
    assert not _compat.has_gradient_hooks(x)
    x.register_hook(print)
    assert _compat.has_gradient_hooks(x)
    _compat.set_backward_hooks(x, None)
    assert not _compat.has_gradient_hooks(x)


def test_an_assertion_on_the_device():
    with pytest.raises(RuntimeError, match="the message"):
        _compat.assert_on_device(torch.tensor(False), "the message")


def test_stored_entries():
    A = torch.sparse_coo_tensor([[0, 0], [1, 1]], [2.0, 3.0], (2, 2))
    assert (_compat.stored_count(A), _compat.uncoalesced_values(A).tolist()) == (2, [2, 3])


def test_functions_and_their_overloads():
    assert _compat.builtins.add is torch.add
    assert ["self", "dim", "dtype"] in [
        [each.name for each in overload] for overload in _compat.overloads_of("cumsum")
    ]


def test_modules():
    module = torch.nn.Sequential(torch.nn.BatchNorm2d(1))
    assert isinstance(module[0], _compat.BatchNorm)
    assert not _compat.has_hooks(module)
    assert not _compat.has_global_hooks()
    with (
        module.register_full_backward_hook(print),
        torch.nn.modules.module.register_module_forward_hook(print),
    ):
        assert _compat.has_hooks(module)
        assert _compat.has_global_hooks()


def test_will_run():
    x, w = (torch.ones(2, requires_grad=True) for _ in "xw")
    product, seen = (2 * x) * w, []
    steps = [step for step, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: seen.append([_compat.will_run(step) for step in steps]))
    for wanted in ([x], [w]):
        torch.autograd.grad(product.sum(), wanted, retain_graph=True)
    product.sum().backward()
    assert seen == [[True, False], [False, True], [True, True]]


def test_dynamos_examples():
    seen = []

    def backend(module, inputs):
        seen.extend(_compat.example_values(module.graph).values())
        return module.forward

    torch.compiler.reset()
    torch.compile(lambda x: x[1:] * 2, backend=backend, dynamic=True)(torch.ones(5))
    x, view, product = (each for each in seen if type(each) is _compat.FakeTensor)
    assert _compat.storage_id(x) == _compat.storage_id(view) != _compat.storage_id(product)
    assert _compat.expression_of(x.shape[0]) - _compat.expression_of(view.shape[0]) == 1


def test_a_skipped_frame_runs_eagerly():
    def backend(module, inputs):
        raise _compat.SkipFrame("declined")

    torch.compiler.reset()
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(())) == 2


def test_is_compiled():
    module = torch.nn.Identity()
    assert not _compat.is_compiled(module)
    assert _compat.is_compiled(torch.compile(module, backend="eager"))
    assert _compat.is_compiled(torch.compile(lambda x: x, backend="eager"))
    module.compile(backend="eager")
    assert _compat.is_compiled(module)
