"""Keeps the latest jobs' results on disk, so that a workflow that was not showing finds its result after a restart."""

import contextlib
import hashlib
import json
from pathlib import Path

import folder_paths

from ...compile.cache.files import write_whole

_MOST_JOBS = 64
_PREFIX = "benchmark-result-"

Results = dict[str, object]
"""By the node's id in the prompt."""

_unwritten: dict[str, Results] = {}
"""Those that the disk did not take."""


def keep_result(job: str, node: str, result: object) -> None:
    results, file = results_of(job) | {node: result}, _file_of(job)
    try:
        write_whole(file, json.dumps(results).encode())
    except OSError:
        _unwritten[job] = results
        if len(_unwritten) > _MOST_JOBS:
            del _unwritten[next(iter(_unwritten))]
    with contextlib.suppress(OSError):
        for old in sorted(file.parent.glob(f"{_PREFIX}*.json"), key=lambda each: each.stat().st_mtime)[:-_MOST_JOBS]:
            old.unlink()


def has_results(job: str) -> bool:
    return job in _unwritten or _file_of(job).is_file()


def results_of(job: str) -> Results:
    try:
        return _unwritten.get(job) or dict(json.loads(_file_of(job).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _file_of(job: str) -> Path:
    name = f"{_PREFIX}{hashlib.sha256(job.encode()).hexdigest()[:32]}.json"
    return Path(folder_paths.get_system_user_directory("quickstep"), "results", name)
