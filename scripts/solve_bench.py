"""Generate and solve instances of every NP-hard task, past the cache, and print the manual's table."""

import argparse
import time
from itertools import pairwise

from rlreason.tasks import generate_problems
from rlreason.tasks.catalogue import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--level", default="bench")
    parser.add_argument("--size", type=int, default=20)
    arguments = parser.parse_args()

    print("| Task | Proved | CPU seconds | Slowest instance |\n|---|---|---|---|")
    started, all_proved = time.perf_counter(), 0
    for name in arguments.tasks:
        task, proved, times = TASKS[name.casefold()], 0, [time.process_time()]
        for problem in generate_problems(name, split="val", level=arguments.level, size=arguments.size):
            instance = task.read(problem.columns["question"])
            answer, optimal = task.solve(instance)
            assert task.evaluate(instance, answer) is not None, f"{problem.origin}: the checker rejects the reference"
            proved += optimal
            times.append(time.process_time())
        slowest = max(after - before for before, after in pairwise(times))
        print(f"| `{task.name}` | {proved}/{arguments.size} | {times[-1] - times[0]:.1f} | {slowest:.2f} |", flush=True)
        all_proved += proved
    print(
        f"\nProved {all_proved} of {arguments.size * len(arguments.tasks)} "
        f"in {time.process_time():.0f} s of CPU time and {time.perf_counter() - started:.0f} s of wall time."
    )


if __name__ == "__main__":
    main()
