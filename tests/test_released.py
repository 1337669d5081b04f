"""What the releases promised: their names, signatures and flags.

`python tests/test_released.py COMMIT` adds the record of the installed release to stored/.
"""

import argparse
import enum
import importlib
import inspect
import json
import pickle
import re
import sys
from pathlib import Path

import pytest

from fusedmm import _cli

# Each public module, with a package that it needs.
MODULES = {
    "fusedmm": "numpy",
    "fusedmm.torch": "torch",
    "fusedmm.pyg": "torch_geometric",
    "fusedmm.distributed": "torch",
}
STORED = Path(__file__).parent / "stored"  # not from support, which a release may not fit
CHANGELOG = Path(__file__).parent.parent / "CHANGELOG.md"
RELEASES = [json.loads(path.read_bytes()) for path in sorted(STORED.glob("interface-*.json"))]


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def public_members(module, kind):
    members = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
    if module.__name__ == "fusedmm.pyg":  # the others are there for PyG to call
        return {name: each for name, each in members.items() if name == "forward"}
    if module.__name__ == "fusedmm.distributed":  # the others are there for the layers to call
        return {name: each for name, each in members.items() if each.__doc__}
    return members


def signatures(module):
    """Of each public function, class, method, property and member, by its dotted name."""
    found = {}
    for name in module.__all__:
        public = getattr(module, name)
        if isinstance(public, enum.EnumMeta):
            found |= {f"{name}.{each.name}={each.value}": [] for each in public}
            continue
        # A layer's constructor is PyG's, and a rank's graph is only made by functions.
        has_no_constructor = hasattr(public, "propagate") or name == "DistributedGraph"
        found[name] = [] if has_no_constructor else parameters(public)
        if inspect.isclass(public):
            for member, given in public_members(module, public).items():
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


def listed_defaults():
    """Return the changelog's new defaults, by function and argument or by command and flag."""
    row = r"^\| `([\w. ]+)` \| (`.+`) \| `(.+)` \|$"
    return {
        (owner, argument): default
        for owner, arguments, default in re.findall(row, CHANGELOG.read_text("utf-8"), re.M)
        for argument in re.findall(r"`(.+?)`", arguments)
    }


def accepts_old_calls(now, before):
    """Old arguments keep their names, places and defaults, and new ones are optional."""
    by_place = [each for each in before if "POSITIONAL" in each[1]]
    added = [each for each in now if each not in before]
    return (
        now[: len(by_place)] == by_place
        and all(each in now for each in before)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def imported(name):
    pytest.importorskip(MODULES[name])
    return importlib.import_module(name)


@pytest.mark.parametrize(
    ("module_name", "recorded"),
    [
        pytest.param(name, recorded, id=f"{release['commit']}-{name}")
        for release in RELEASES
        for name, recorded in release["signatures"].items()
    ],
)
def test_names_and_signatures(module_name, recorded):
    now, listed = signatures(imported(module_name)), listed_defaults()
    for name, before in recorded.items():
        promised = []
        for argument, kind, default in before:
            changed = [argument, kind, listed.get((f"{module_name}.{name}", argument), default)]
            promised.append(changed if changed in now[name] else [argument, kind, default])
        assert accepts_old_calls(now[name], promised), name


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release["commit"])
def test_command_flags(release):
    now, listed = flags(_cli._parser()), listed_defaults()
    for name, before in release["flags"].items():
        command, flag = name.split()
        defaults = before["default"], listed.get((f"fusedmm {command}", flag))
        assert now[name]["default"] in defaults, name
        assert set(before["choices"]) <= set(now[name]["choices"]), name
        assert all(now[name][key] == before[key] for key in ("values", "is_required")), name


@pytest.mark.parametrize("module_name", MODULES)
def test_a_pickle_names_a_function_or_class_by_its_public_module(module_name):
    module = imported(module_name)
    for name in module.__all__:
        public = getattr(module, name)
        pickled = pickle.dumps(public, protocol=0, fix_imports=False)
        assert pickled.startswith(f"c{module_name}\n{name}\n".encode())
        assert pickle.loads(pickled) is public


if __name__ == "__main__":
    record = {
        "commit": sys.argv[1],
        "signatures": {name: signatures(importlib.import_module(name)) for name in MODULES},
        "flags": flags(_cli._parser()),
    }
    (STORED / f"interface-{record['commit']}.json").write_text(json.dumps(record) + "\n")
