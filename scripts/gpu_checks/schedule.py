"""Running checks in order, within a time budget."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_checks import processes
from gpu_checks.bench import Bench, Figures


@dataclass(frozen=True)
class Task:
    name: str
    check: processes.Check
    is_timing: bool = True  # and so has the machine to itself


def run_tasks(tasks: list[Task], bench: Bench, seconds: float, side_by_side: int) -> Iterator[tuple[str, Figures]]:
    """Yield each task's name and result as it ends. Tasks for which no time is left are not started.

    While others wait, a task may take half of `seconds` at most, so that one which hangs does not cost them all.
    """
    deadline = time.monotonic() + seconds
    waiting = list(tasks)
    running: dict[Task, processes.Process] = {}
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and time.monotonic() < deadline and _may_start(waiting[0], list(running), side_by_side):
                task = waiting.pop(0)
                running[task] = processes.Process(task.check, bench, own_group=True)
            for task, process in list(running.items()):
                spent = time.monotonic() - process.started
                if process.has_ended():
                    result = process.wait()
                elif time.monotonic() >= deadline or (waiting and spent > seconds / 2):
                    result = {"status": "cut off", "reason": "it ran out of time", "log": process.log()}
                else:
                    continue
                running.pop(task).kill()
                yield task.name, result | {"seconds": spent}
            time.sleep(0.05)
    finally:
        for process in running.values():
            process.kill()


def _may_start(task: Task, running: list[Task], side_by_side: int) -> bool:
    if not running:
        return True
    return len(running) < side_by_side and not any(each.is_timing for each in [task, *running])
