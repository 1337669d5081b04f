"""The back end of ``torch.compile`` on models in plain PyTorch."""

import copy
import subprocess
import sys

import force_field
import plain_models as models
import pytest
import torch
import torch.nn.functional as F
from backend_support import compiled, derivatives, same_as_eager
from plain_models import summed
from tensor_inputs import leaf
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedmm.torch as ft
from fusedmm.torch import _matrices
from fusedmm.torch.fusion.dynamo import backend


def graph(nodes=12, edges=70, width=4):
    """Features, sources and targets. The last vertex has no edge."""
    return leaf(nodes, width), *torch.randint(nodes - 1, (2, edges))


def convolution(x, i, j):
    return summed((x[i] - x[j]).tanh(), j, len(x))


def outcomes(records):
    return [record.fused for record in records]


@pytest.mark.parametrize("kind", [models.EGNN, models.SchNet, models.PaiNN])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_force_field(kind, dynamic, interpreted):
    z, pos, edge_index, batch = models.molecules(2, cutoff=3)
    arguments = z, pos.double().requires_grad_(), edge_index, batch, 2
    records = same_as_eager(kind(16, 2).double(), *arguments, dynamic=dynamic)
    assert sum(outcomes(records)) >= 3


@pytest.mark.parametrize(
    ("kind", "widths"),
    [
        (models.EGNNLayer, [(12, 16), (12, 3)]),
        (models.GatedGCNLayer, [(12, 16), (70, 16)]),
        (models.GATLayer, [(12, 16)]),
        (models.MeshGraphNetLayer, [(12, 16), (70, 16)]),
    ],
)
def test_a_layer_on_compiled_kernels(kind, widths):
    arguments = *(leaf(*shape) for shape in widths), torch.randint(11, (2, 70))
    assert any(outcomes(same_as_eager(kind(16).double(), *arguments)))


@pytest.mark.parametrize("relations", [0, 5])
def test_a_decoder(relations):
    indices = [torch.randint(count, (70,)) for count in (12, 12, 5)]
    assert outcomes(same_as_eager(models.Decoder(12, 8, relations).double(), *indices)) == [True]


@pytest.mark.usefixtures("interpreted")
class TestMeaning:
    def test_third_derivatives(self):
        assert outcomes(same_as_eager(convolution, *graph(), order=3)) == [True]

    def test_three_indices_into_tables_that_may_grow(self):
        def model(x, i, j, k):
            return summed(x[i] * x[j] * x[k], k, len(x))

        assert any(outcomes(same_as_eager(model, *graph(), torch.randint(12, (70,)), dynamic=True)))

    def test_two_sets_of_vertices_and_int32_indices(self):
        def model(x, y, i, j):
            return summed(x[i] * y[j], j, len(y)), summed(x[i] + y[j].sin(), i, len(x))

        i, j = (torch.randint(n, (70,), dtype=torch.int32) for n in (12, 5))
        assert outcomes(same_as_eager(model, leaf(12, 4), leaf(5, 4), i, j)) == [True, True]

    def test_a_returned_value_is_on_the_way_to_the_result(self):
        def model(x, i, j):
            offset = x[i] - x[j]
            return summed(offset.sin() * x[i], j, len(x)), offset

        def by_offset(function):
            out, offset = function(*arguments)
            return torch.autograd.grad(out.square().sum(), offset)

        arguments = graph()
        assert_close(by_offset(compiled(model)), by_offset(model))

    def test_an_input_may_change_before_the_backward_pass(self):
        def gradient(function):
            own = x * 1
            out = function(own, i, j)
            own += out.detach()
            return torch.autograd.grad(out.square().sum(), x)

        x, i, j = graph()
        assert_close(gradient(compiled(convolution)), gradient(convolution))

    def test_an_index_that_changes_within_the_graph(self):
        def model(x, i, j):
            i = i.clone()
            first = x[i]
            i.copy_(j.flip(0))
            return summed(first * x[i], j, len(x))

        same_as_eager(model, *graph(), order=0)

    def test_a_changed_input_matters_only_if_it_shares_memory(self):
        def model(x, total, i, j):
            first = x[i]
            total += 1
            return summed(first * x[j], j, len(x))

        ours, (_, i, j) = compiled(model), graph()
        for shares in (False, True):
            x, twin = (torch.arange(48.0).view(12, 4) for _ in range(2))
            given, same = ((t, t[:1] if shares else torch.zeros(1, 4), i, j) for t in (x, twin))
            assert_close(ours(*given), model(*same))
            assert outcomes(ft.explain(ours, *given)) == [not shares]

    @pytest.mark.parametrize("writes", [False, True])
    def test_data_may_be_read_or_written(self, writes):
        def model(x, i, j):
            x = x * 1
            first, data = x[i], x.data
            if writes:
                data.mul_(2)
            return summed(first + x[j], j, len(x))

        assert (outcomes(same_as_eager(model, *graph())) == [True]) != writes

    def test_an_index_that_changes_between_calls(self):
        (x, i, j), ours = graph(), compiled(convolution)
        for _ in range(2):
            assert_close(ours(x, i, j), convolution(x, i, j))
            i.numpy()[:30] = 0

    def test_dropout_draws_once_for_all_its_readers(self):
        def model(x, i, j):
            m = F.dropout(x[i] * x[j], 0.5)
            return summed(m, i, len(x)).sum(), summed(m, j, len(x)).sum()

        _, i, j = graph(edges=2000)
        ours, x = compiled(model), torch.ones(12, 4)
        first, second = ours(x, i, j)
        assert first == second != ours(x, i, j)[0]
        assert 7600 < first < 8400

    def test_a_custom_function_has_its_second_derivative(self):
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := x.exp())
                return y

            @staticmethod
            def backward(ctx, G):
                return G * ctx.saved_tensors[0]

        def model(x, i, j):
            return convolution(Exp.apply(x), i, j)

        assert outcomes(same_as_eager(model, *graph())) == [True]

    def test_a_checkpoint(self):
        def model(x, i, j):
            return checkpoint(convolution, x.sin(), i, j, use_reentrant=False)

        assert outcomes(same_as_eager(model, *graph())) == [True]

    def test_a_checkpoint_repeats_its_dropout(self):
        def inner(x, i, j):
            return summed(F.dropout(F.dropout(x, 0.5)[i], 0.5), j, len(x))

        x, i, j = graph()
        out = compiled(lambda *given: checkpoint(inner, *given, use_reentrant=False))(x, i, j).sum()
        assert_close((torch.autograd.grad(out, x)[0] * x).sum(), out)  # as it is linear in x

    def test_a_weight_keeps_its_gradient_when_its_data_is_assigned(self):
        class Halving(torch.nn.Linear):
            def forward(self, x, i, j):
                out = convolution(x + self.bias, i, j) + self.bias
                self.bias.data = self.bias.data / 2
                return out

        same_as_eager(Halving(4, 4).double(), *graph())

    @pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
    def test_a_transform_within_the_graph(self, transform):
        def model(x, i, j):
            def inner(x):
                return (x[i] * x[j]).sum(1).sin().sum()

            if transform == "jvp":
                return torch.func.jvp(inner, (x,), (x.cos(),))[1]
            return torch.func.grad(inner)(x) if transform == "grad" else torch.vmap(inner)(x[None])

        same_as_eager(model, *graph(), order=1)

    @pytest.mark.parametrize("edges", [0, 1, 12])
    def test_few_edges(self, edges):
        same_as_eager(convolution, *graph(edges=edges))

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_inference(self, mode):
        with mode():
            assert outcomes(same_as_eager(convolution, *graph(), order=0)) == [True]

    def test_autocast(self):
        model, x, edge_index = models.GATLayer(16), torch.randn(12, 16), torch.randint(12, (2, 70))
        with torch.autocast("cpu"):
            assert_close(compiled(model)(x, edge_index), model(x, edge_index), rtol=0.05, atol=0.05)

    def test_coordinates_far_from_the_origin_keep_their_digits(self):
        def model(pos, W, i, j):
            return summed(((pos[i] - pos[j]) @ W).tanh(), j, len(pos))

        _, i, j = graph(edges=700)
        arguments = torch.randn(12, 16) + 4e6, torch.randn(16, 4), i, j
        assert_close(compiled(model)(*arguments), model(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("interpreted")
class TestBadIndices:
    @pytest.mark.parametrize("bad", [12, -13, 2**40])
    @pytest.mark.parametrize("end", [1, 2])
    def test_one_raises_as_in_eager_pytorch(self, bad, end):
        arguments = graph()
        arguments[end][5] = bad
        with pytest.raises(IndexError) as wanted:
            convolution(*arguments)
        with pytest.raises(IndexError) as found:
            compiled(convolution)(*arguments)
        assert str(found.value) == str(wanted.value)

    def test_a_negative_one_counts_from_the_end_only_where_pytorch_lets_it(self):
        x, i, j = graph()
        same_as_eager(convolution, x, i - 12, j)
        for function in (convolution, compiled(convolution)):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                function(x, i, j - 12)

    def test_one_raises_though_only_its_gathers_shape_is_read(self):
        def model(x, i, j):
            return summed(x[j].sin() * torch.ones_like(x[i + 5]), j, len(x))

        with pytest.raises(IndexError):
            compiled(model)(*graph())

    @pytest.mark.parametrize("bad", [5, -1])
    def test_a_third_index_raises(self, bad):
        indices = [torch.randint(count, (70,)) for count in (12, 12, 5)]
        indices[2][9] = bad
        with pytest.raises(IndexError):
            compiled(models.Decoder(12, 8, 5))(*indices)


@pytest.mark.usefixtures("interpreted")
class TestCompilation:
    @pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2)])
    def test_new_graphs_and_sizes_cause_none(self, dynamic, count):
        def counting(*given, **options):
            graphs.append(given[0])
            return backend.backend(*given, options={"force": True})

        graphs = []
        torch.compiler.reset()
        ours = torch.compile(convolution, backend=counting, dynamic=dynamic)
        for nodes, edges in [(12, 70), (15, 90), (300, 500), (20, 5000), (9, 9)]:
            arguments = graph(nodes, edges)
            assert_close(ours(*arguments), convolution(*arguments))
        assert len(graphs) == count

    def test_a_new_width_under_dynamic_shapes(self):
        ours = compiled(convolution, dynamic=True)
        for width in (4, 7, 4):
            arguments = graph(width=width)
            assert_close(derivatives(ours, arguments), derivatives(convolution, arguments))
            assert outcomes(ft.explain(ours, *arguments)) == [True]

    def test_all_layers_and_calls_share_one_plan(self, monkeypatch):
        plans, new_graph = [], _matrices.new_graph
        monkeypatch.setattr(_matrices, "new_graph", lambda *a: plans.append(1) or new_graph(*a))

        def model(x, edge_index):
            i, j = edge_index
            x = x / summed(torch.ones_like(x[i]), j, len(x)).clamp(min=1) * x[i].mean()
            return convolution(convolution(x, i, j), j, i)

        ours, arguments = compiled(model), (leaf(12, 4), torch.randint(12, (2, 70)))
        ours(*arguments), ours(*arguments)
        assert len(plans) == 1

    @pytest.mark.parametrize("given", [{"options": {"fast": True}}, {"mode": "max-autotune"}])
    def test_an_unknown_option_is_named(self, given):
        torch.compiler.reset()
        with pytest.raises(Exception, match=r"'(fast|max-autotune)'; expected only"):
            torch.compile(convolution, backend="fusedmm", **given)(*graph())


def test_inductor_gets_the_rest():
    def model(x, i, j):
        return convolution(x.sin() * 2, i, j).cos() + x

    assert outcomes(same_as_eager(model, *graph(), order=0, inductor=True)) == [True]
    x, i, j = graph()
    ours = compiled(model, inductor=True)
    assert_close(*(torch.autograd.grad(f(x, i, j).sum(), x) for f in (ours, model)))


def test_it_is_found_without_an_import(tmp_path):
    program = """
import torch
x, i = torch.ones(3, 2), torch.tensor([0, 2, 2, 1])
print(torch.compile(lambda x, i: x[i].sum(), backend="fusedmm")(x, i).item())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"8.0"], done.stderr


class TestExplain:
    def test_it_names_the_module_and_the_line(self, interpreted):
        model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([models.GATLayer(64)])})
        model.forward = lambda *given: model["layers"][0](*given)
        torch.compiler.reset()
        records = ft.explain(model, torch.randn(500, 64), torch.randint(500, (2, 50_000)))
        assert [(r.name.endswith("layers.0"), *r[1:]) for r in records] == [
            (True, True, "prebuilt kernels")
        ]
        assert "summed(weight[..., None] * z[src]" in str(records)

    def test_a_small_graph_runs_pytorchs_code(self):
        torch.compiler.reset()
        arguments = graph()
        (record,) = ft.explain(convolution, *arguments)
        assert record[1:] == (False, "it has so little work that PyTorch's own code is faster")
        assert torch.equal(
            torch.compile(convolution, backend="fusedmm")(*arguments), convolution(*arguments)
        )

    def test_it_names_the_call_that_has_no_rule(self, interpreted):
        def model(x, i, j):
            return summed(x[i].cumsum(0), j, len(x))

        first, second = same_as_eager(model, *graph())
        assert (first.fused, second.fused) == (False, False)
        assert (
            "stores its edges' values for cumsum in `return summed(x[i].cumsum(0)" in first.reason
        )

    def test_without_a_compiler(self, in_numpy):
        (record,) = same_as_eager(convolution, *graph())
        assert not record.fused
        assert "install GCC" in record.reason

    def test_it_runs_the_model_once(self, interpreted):
        model = torch.nn.BatchNorm1d(4)
        twin, x = copy.deepcopy(model), torch.randn(9, 4)
        assert len(ft.explain(model, x)) == 0
        twin(x)
        assert_close(model.state_dict(), twin.state_dict())


def test_the_example_trains_a_force_field_to_eagers_loss():
    torch.compiler.reset()
    found, wanted = (force_field.train(is_fused, 12)[0] for is_fused in (True, False))
    assert found == pytest.approx(wanted, rel=1e-3)
    assert found != wanted  # as they would be, had nothing been fused
    assert found[-1] < found[0] / 2
