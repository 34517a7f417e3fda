"""What each of our nodes has to show, for each recent job. The page asks for it, and keeps no state of its own."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

_MOST_JOBS = 2000
_MOST_JOBS_WITH_RESULTS = 64

Shown = Mapping[str, object]


class TabState(TypedDict):
    started: list[str | None]
    statuses: dict[str, Shown | None]
    phases: dict[str, str | None]
    results: dict[str, str | None]


@dataclass
class _Job:
    """Each is by the node's id in the prompt, which within subgraphs is such as "12:5"."""

    recipes: dict[str, Hashable] = field(default_factory=dict)
    statuses: dict[str, Shown] = field(default_factory=dict)
    phases: dict[str, str | None] = field(default_factory=dict)
    results: dict[str, Shown] = field(default_factory=dict)

    def status_for(self, node: str, recipe: Hashable) -> Shown | None:
        """The node's own, else that of an equal node, whose output ComfyUI has given it."""
        alike = (each for each in (node, *self.statuses) if self.recipes.get(each) == recipe)
        return next((self.statuses[each] for each in alike if each in self.statuses), None)


class StatusStore:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str | None, _Job] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, job: str | None, node: str, recipe: Hashable) -> None:
        """At the start of a job. If ComfyUI has cached all that uses the node, the last that it did still holds."""
        with self._lock:
            now = self._job(job)
            found = (each.status_for(node, recipe) for each in reversed(self._jobs.values()) if each is not now)
            earlier = next(filter(None, found), None)
            now.recipes[node] = recipe
            if earlier is not None:
                now.statuses.setdefault(node, {**earlier, "is_earlier": True})

    def set_status(self, job: str | None, node: str, status: Shown) -> None:
        with self._lock:
            self._job(job).statuses[node] = status

    def set_phase(self, job: str | None, node: str, phase: str | None) -> None:
        with self._lock:
            self._job(job).phases[node] = phase

    def set_result(self, job: str | None, node: str, result: Shown) -> None:
        with self._lock:
            self._job(job).results[node] = result
            for old in [each for each in self._jobs.values() if each.results][:-_MOST_JOBS_WITH_RESULTS]:
                old.results.clear()

    def state(self, jobs: Collection[str]) -> TabState:
        """That of a workflow tab which has queued `jobs`. A result is named by its job, because it is large."""
        with self._lock:
            started = {job: each for job, each in self._jobs.items() if job in jobs}
            latest = next(reversed(started.values()), _Job())
            shared = {node: latest.status_for(node, recipe) for node, recipe in latest.recipes.items()}
            return {
                "started": list(started),
                "statuses": shared | latest.statuses,
                "phases": dict(latest.phases),
                "results": {node: job for job, each in started.items() for node in each.results},
            }

    def result(self, job: str, node: str) -> Shown | None:
        with self._lock:
            return self._jobs.get(job, _Job()).results.get(node)

    def _job(self, job: str | None) -> _Job:
        if job not in self._jobs and len(self._jobs) >= _MOST_JOBS:
            self._jobs.popitem(last=False)
        return self._jobs.setdefault(job, _Job())


STATUS_STORE = StatusStore()
