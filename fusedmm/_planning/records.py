"""Tuning results and written kernels as plain data: in pickled plans, and in JSON files on disk."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from fusedmm._core.cache import private_folder, write_files
from fusedmm._core.pattern import Pattern
from fusedmm._core.schedule import Schedule

from .features import Features
from .outcomes import Outcome, Outcomes, Problem
from .strategies import Choice, Mapping, Record, Records, Strategy, Trial, Work

_VERSION = 1
_FOLDER = f"tuning-{_VERSION}"
WINNERS_FOLDER = f"kernels-{_VERSION}"
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def as_plain(records: Records) -> list[dict[str, object]]:
    return [
        {
            "hardware": hardware,
            "work": work._asdict(),
            "choice": record.choice._asdict(),
            "trials": [
                trial._asdict() | {"strategy": trial.strategy._asdict()} for trial in record.trials
            ],
            "budget": record.budget,
        }
        for (hardware, work), record in records.items()
    ]


def _choice(fields: dict[str, Any]) -> Choice:
    return Mapping(**fields) if "team" in fields else Strategy(**fields)


def from_plain(entries: list[dict[str, Any]]) -> Records:
    return {
        (entry["hardware"], Work(**entry["work"])): Record(
            _choice(entry["choice"]),
            tuple(Trial(**t | {"strategy": _choice(t["strategy"])}) for t in entry["trials"]),
            entry["budget"],
        )
        for entry in entries
    }


def key_for(F: Features, work: Work, schedule: Schedule | None, hardware: str) -> str:
    sizes = schedule and (schedule.feature_tile, schedule.column_block)
    described = int(F.rows), int(F.columns), work, sizes, hardware
    digest = hashlib.sha256(json.dumps(described).encode())
    digest.update(F.indptr.data)
    digest.update(F.indices.data)
    return digest.hexdigest()


def outcomes_as_plain(outcomes: Outcomes) -> list[dict[str, object]]:
    return [
        {"hardware": hardware, "problem": _plain_problem(problem), **outcome._asdict()}
        for (hardware, problem), outcome in outcomes.items()
    ]


def _plain_problem(problem: Problem) -> dict[str, object]:
    stages = problem.pattern and problem.pattern.names.split()
    return problem._asdict() | {"pattern": stages}


def outcomes_from_plain(entries: list[dict[str, Any]]) -> Outcomes:
    outcomes = {}
    for entry in entries:
        stages = entry["problem"]["pattern"]
        problem = Problem(**entry["problem"] | {"pattern": stages and Pattern(*stages)})
        outcome = Outcome(entry["reason"], entry["source"], tuple(entry["transcript"]))
        outcomes[entry["hardware"], problem] = outcome
    return outcomes


def winner_key(F: Features, problem: Problem, hardware: str) -> str:
    described = F.digest, _plain_problem(problem), hardware
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _seal(key: str, entries: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, key, entries]).encode()).hexdigest()


def _read(folder: str, key: str, parse: Callable[[Any], dict[_Key, _Value]]) -> dict[_Key, _Value]:
    """Read a cached entry. The result is empty if it is missing, damaged, or another key's."""
    try:
        stored = json.loads((private_folder(folder) / f"{key}.json").read_bytes())
        is_whole = stored["seal"] == _seal(key, stored["records"])
        return parse(stored["records"]) if is_whole else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _write(folder: str, key: str, entries: object) -> None:
    stored = {"version": _VERSION, "records": entries, "seal": _seal(key, entries)}
    write_files(folder, {f"{key}.json": json.dumps(stored, indent=1).encode()})


def find(key: str) -> Records:
    return _read(_FOLDER, key, from_plain)


def keep(key: str, records: Records) -> None:
    _write(_FOLDER, key, as_plain(records))


def find_winner(key: str) -> Outcomes:
    return _read(WINNERS_FOLDER, key, outcomes_from_plain)


def keep_winner(key: str, outcomes: Outcomes) -> None:
    _write(WINNERS_FOLDER, key, outcomes_as_plain(outcomes))
