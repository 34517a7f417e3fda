"""What each of our nodes has to show, for each recent job. The page asks for it, and keeps no state of its own."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import TypedDict

from ...status.headline import Shown, after_the_job

_MOST_JOBS = 2000
_WAITING: Shown = {"tone": "idle", "headline": "Waiting for this job", "remark": ""}


class TabState(TypedDict):
    started: list[str | None]
    is_running: bool
    statuses: dict[str, Shown | None]
    phases: dict[str, str | None]
    titles: dict[str, str]


@dataclass
class _Job:
    """Each is by the node's id in the prompt, which within subgraphs is such as "12:5"."""

    signatures: dict[str, Hashable] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    statuses: dict[str, Shown] = field(default_factory=dict)
    phases: dict[str, str | None] = field(default_factory=dict)

    def status_for(self, node: str, signature: Hashable) -> Shown | None:
        """The node's own, else that of an equal node, whose output ComfyUI has given it."""
        alike = (each for each in (node, *self.statuses) if self.signatures.get(each) == signature)
        return next((self.statuses[each] for each in alike if each in self.statuses), None)

    def shown(self, is_running: bool) -> dict[str, Shown | None]:
        found = {node: self.status_for(node, signature) for node, signature in self.signatures.items()} | self.statuses
        if is_running:
            return {node: each if each and not each.get("is_earlier") else _WAITING for node, each in found.items()}
        return {node: each and after_the_job(each) for node, each in found.items()}


class StatusStore:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str | None, _Job] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, job: str | None, node: str, signature: Hashable, title: str) -> Shown | None:
        """At the start of a job. If ComfyUI has cached all that uses the node, the last that it did still holds.

        Returns the node's status in this job so far.
        """
        with self._lock:
            now = self._job(job)
            found = (each.status_for(node, signature) for each in reversed(self._jobs.values()) if each is not now)
            earlier = next(filter(None, found), None)
            now.signatures[node], now.titles[node] = signature, title
            if earlier is not None:
                now.statuses.setdefault(node, {**earlier, "is_earlier": True})
            return now.statuses.get(node)

    def set_status(self, job: str | None, node: str, status: Shown) -> None:
        with self._lock:
            self._job(job).statuses[node] = status

    def set_phase(self, job: str | None, node: str, phase: str | None) -> None:
        with self._lock:
            self._job(job).phases[node] = phase

    def state(self, jobs: Collection[str | None], running: str | None = None) -> TabState:
        """That of a workflow which has queued `jobs`, while the server is `running` that job."""
        with self._lock:
            started = [job for job in self._jobs if job in jobs]
            latest = self._jobs[started[-1]] if started else _Job()
            is_running = running is not None and running in started[-1:]
            return {
                "started": started,
                "is_running": is_running,
                "statuses": latest.shown(is_running),
                "phases": dict(latest.phases),
                "titles": dict(latest.titles),
            }

    def _job(self, job: str | None) -> _Job:
        if job not in self._jobs and len(self._jobs) >= _MOST_JOBS:
            self._jobs.popitem(last=False)
        return self._jobs.setdefault(job, _Job())


STATUS_STORE = StatusStore()
