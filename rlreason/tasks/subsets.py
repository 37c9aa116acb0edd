"""What the tasks share whose answer is a set of ids."""

from abc import abstractmethod
from collections.abc import Collection, Hashable
from typing import Any, ClassVar

from rlreason.tasks.base import Task
from rlreason.tasks.solver import cp_model, search


class SubsetTask(Task):
    """The checker uses `allows` and the solver uses `constrain`, so each is a test of the other."""

    solver_parameters: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def ids(self, instance: Any) -> Collection[int]: ...

    @abstractmethod
    def allows(self, instance: Any, chosen: set[int]) -> bool: ...

    @abstractmethod
    def constrain(self, model: Any, instance: Any, take: dict[int, Any]) -> None:
        """Add the task's rules on the Boolean variables `take[id]`."""

    def worth(self, instance: Any, item: int) -> int:
        return 1

    def evaluate(self, instance: Any, answer: Any) -> int | None:
        chosen = set(answer)
        if len(chosen) < len(answer) or not chosen.issubset(self.ids(instance)) or not self.allows(instance, chosen):
            return None
        return sum(self.worth(instance, item) for item in chosen)

    def canonical(self, answer: Any) -> Hashable:
        return tuple(sorted(answer))

    def solve(self, instance: Any) -> tuple[Any, bool]:
        model = cp_model().CpModel()
        take = {item: model.new_bool_var("") for item in self.ids(instance)}
        self.constrain(model, instance, take)
        optimise = model.maximize if self.maximize else model.minimize
        optimise(sum(self.worth(instance, item) * taken for item, taken in take.items()))
        solver, proved = search(model, **self.solver_parameters)
        return [item for item, taken in take.items() if solver.value(taken)], proved
