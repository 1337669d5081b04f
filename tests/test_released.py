"""What release 0.1 promised: its names, signatures, flags and pickles.

`python tests/test_released.py COMMIT` adds the record of the installed release to stored/.
"""

import argparse
import enum
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import pytest

import fusedmm as fm
from fusedmm import _cli

MODULES = {"fusedmm": "numpy", "fusedmm.torch": "torch", "fusedmm.pyg": "torch_geometric"}
STORED = Path(__file__).parent / "stored"  # not from support, which a release may not fit
RELEASES = [json.loads(path.read_bytes()) for path in sorted(STORED.glob("interface-*.json"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release["commit"])


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def signatures(module):
    """Of each public function, class, method, property and member, by its dotted name."""
    found = {}
    for name in module.__all__:
        public = getattr(module, name)
        if isinstance(public, enum.EnumMeta):
            found |= {f"{name}.{each.name}={each.value}": [] for each in public}
            continue
        is_layer = module.__name__ == "fusedmm.pyg"  # its constructor is PyG's
        found[name] = [] if is_layer else parameters(public)
        for member, given in vars(public).items() if inspect.isclass(public) else ():
            if not member.startswith("_") and (not is_layer or member == "forward"):
                found[f"{name}.{member}"] = parameters(given) if callable(given) else []
    return found


def flags(parser, command="fusedmm"):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, name)
            continue
        for flag in action.option_strings or [action.dest]:
            found[f"{command} {flag}"] = {
                "default": str(action.default),
                "values": action.nargs,
                "is_required": action.required,
                "choices": list(action.choices or ()),
            }
    return found


def pickled_name(public):
    return f"{public.__module__} {public.__qualname__}"


def accepts_old_calls(now, before):
    """Old arguments keep their names, places and defaults, and new ones are optional."""
    by_place = [each for each in before if "POSITIONAL" in each[1]]
    added = [each for each in now if each not in before]
    return (
        now[: len(by_place)] == by_place
        and all(each in now for each in before)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.fixture(params=MODULES)
def module(request):
    pytest.importorskip(MODULES[request.param])
    return importlib.import_module(request.param)


@each_release
def test_names_and_signatures(release, module):
    now = signatures(module)
    for name, before in release["signatures"][module.__name__].items():
        assert accepts_old_calls(now[name], before), name


@each_release
def test_command_flags(release):
    now = flags(_cli._parser())
    for flag, before in release["flags"].items():
        assert set(before["choices"]) <= set(now[flag]["choices"]), flag
        assert now[flag] | {"choices": None} == before | {"choices": None}, flag


@each_release
def test_functions_and_classes_unpickle_from_where_they_stood(release, module):
    for name, place in release["pickled"][module.__name__].items():
        reference = "c{}\n{}\n.".format(*place.split()).encode()
        assert pickle.loads(reference) is getattr(module, name)


def test_a_marked_operand_unpickles():
    operand = pickle.loads((STORED / "operand-v1.pickle").read_bytes())
    assert type(operand) is type(fm.rows([]))
    assert repr(operand) == "cols([1.0, 2.0])"


if __name__ == "__main__":
    modules = {name: importlib.import_module(name) for name in MODULES}
    record = {
        "commit": sys.argv[1],
        "signatures": {name: signatures(module) for name, module in modules.items()},
        "flags": flags(_cli._parser()),
        "pickled": {
            name: {each: pickled_name(getattr(module, each)) for each in module.__all__}
            for name, module in modules.items()
        },
    }
    (STORED / f"interface-{record['commit']}.json").write_text(json.dumps(record) + "\n")
