"""CP-SAT with an effort that does not depend on the machine or its load."""

from typing import Any

from rlreason.errors import import_extra

EFFORT = 10.0  # in CP-SAT's deterministic seconds, which count operations and not time


class NoSolution(Exception):
    """The search ended without a feasible answer."""


def cp_model() -> Any:
    return import_extra("ortools.sat.python.cp_model", "tasks")


def search(model: Any, **parameters: Any) -> tuple[Any, bool]:
    """The solver, which holds the best solution found, and whether that is proved optimal."""
    solver = cp_model().CpSolver()
    # Left to itself CP-SAT takes over Ctrl-C, and would report the interrupted search as its best effort.
    fixed = {"num_workers": 1, "max_deterministic_time": EFFORT, "catch_sigint_signal": False}
    for name, value in (fixed | parameters).items():
        setattr(solver.parameters, name, value)
    status = solver.solve(model)
    if status not in (cp_model().OPTIMAL, cp_model().FEASIBLE):
        raise NoSolution(solver.status_name(status))
    return solver, status == cp_model().OPTIMAL
