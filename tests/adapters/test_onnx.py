"""Exports to ONNX, run in onnxruntime on other inputs than they were made with."""

import io

import pytest
import torch
from test_transforms import STEADY, case
from torch.testing import assert_close

import fusedmm as fm
import fusedmm.torch as ft

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_numpy")]
each_exporter = pytest.mark.parametrize("dynamo", [False, True])


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *inputs):
        return self.call(*inputs)


def exported(model, inputs, dynamo, free_axes=()):
    names, file = [f"input{k}" for k in range(len(inputs))], io.BytesIO()
    axes = {name: {axis: f"{name}_size"} for name, axis in zip(names, free_axes, strict=False)}
    options = {"input_names": names, "dynamic_axes": axes or None, "opset_version": 18}
    program = torch.onnx.export(
        model.eval(), inputs, None if dynamo else file, dynamo=dynamo, **options
    )
    stored = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    session = onnxruntime.InferenceSession(stored, providers=["CPUExecutionProvider"])

    def run(*given):
        fed = {each.name: given[names.index(each.name)].numpy() for each in session.get_inputs()}
        return torch.from_numpy(session.run(None, fed)[0])

    return run


@each_exporter
def test_an_edge_function_follows_its_input(dynamo):
    P, x = ft.from_edge_index(torch.tensor([[0, 1], [2, 2]])), torch.tensor([[1.0], [2.0], [4.0]])
    model = Calling(lambda a: ft.aggregate(P, lambda u, v: u * v, fm.rows(a), fm.cols(a)))
    assert exported(model, (x,), dynamo)(2 * x).tolist() == [[0], [0], [48]]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, False) for name in STEADY] + [(name, True) for name in STEADY[::3]],  # that one is slow
)
def test_functions(name, dynamo):
    call, leaves = case(name)
    inputs = tuple(each.detach().float() for each in leaves)
    other = [1.5 * each for each in inputs]
    assert_close(
        exported(Calling(call), inputs, dynamo)(*other), call(*other), rtol=1e-4, atol=1e-5
    )
