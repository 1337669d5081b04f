"""Tuning results as plain data: in pickled plans, and on disk as one JSON file for each work."""

import hashlib
import json
from typing import Any

from .._cache import private_folder, write_files
from .._schedule import Schedule
from .features import Features
from .planner import Records
from .strategies import Choice, Mapping, Record, Strategy, Trial, Work

_VERSION = 1
_FOLDER = f"tuning-{_VERSION}"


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


def _seal(key: str, entries: object) -> str:
    return hashlib.sha256(json.dumps([_VERSION, key, entries]).encode()).hexdigest()


def find(key: str) -> Records:
    """Empty if the entry is missing, damaged, or another key's."""
    try:
        stored = json.loads((private_folder(_FOLDER) / f"{key}.json").read_bytes())
        is_whole = stored["seal"] == _seal(key, stored["records"])
        return from_plain(stored["records"]) if is_whole else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def keep(key: str, records: Records) -> None:
    entries = as_plain(records)
    stored = {"version": _VERSION, "records": entries, "seal": _seal(key, entries)}
    write_files(_FOLDER, {f"{key}.json": json.dumps(stored, indent=1).encode()})
