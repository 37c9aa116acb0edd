"""Tasks that choose among numbered sets, numbers or items."""

from collections.abc import Collection, Hashable
from random import Random
from typing import Any, ClassVar, NamedTuple

from rlreason.tasks.base import Span, by_level
from rlreason.tasks.fields import by_id, listed, numbered, whole, wholes
from rlreason.tasks.subsets import SubsetTask

IMPOSSIBLE = "Impossible"


class Cover(NamedTuple):
    universe: set[int]
    sets: dict[int, set[int]]


class SetCover(SubsetTask):
    name = "set-cover"
    category = "selection"
    statement = f"List the ids of as few sets as possible that together hold every element, or say {IMPOSSIBLE}."
    example = {"U": [0, 1, 2], "S": numbered([[0, 1], [1], [2]])}, "[0, 2]"
    maximize = False
    solver_parameters: ClassVar = {"linearization_level": 2}
    levels = by_level(
        elements=[(4, 4), (10, 20), (20, 25), (25, 30), (30, 40)],
        sets=[(4, 4), (5, 10), (10, 15), (15, 25), (20, 30)],
        density=[0.45, 0.3, 0.25, 0.2, 0.2],
    )

    def generate(self, rng: Random, elements: Span, sets: Span, density: float) -> Any:
        universe = list(range(rng.randint(*elements)))
        family = [{item for item in universe if rng.random() < density} for _ in range(rng.randint(*sets))]
        for item in sorted(set(universe).difference(*family)):
            rng.choice(family).add(item)
        return {"U": universe, "S": numbered(sorted(members) or [rng.choice(universe)] for members in family)}

    def read(self, question: Any) -> Cover:
        return Cover(set(wholes(question["U"])), {key: set(wholes(row)) for key, row in by_id(question["S"]).items()})

    def describe(self, cover: Cover) -> str:
        sets = (f"Set {key}: {listed(sorted(members))}" for key, members in cover.sets.items())
        return "\n".join([f"Elements: {listed(sorted(cover.universe))}", *sets])

    def parse(self, text: str) -> Any:
        return IMPOSSIBLE if text.strip("\"'").casefold() == IMPOSSIBLE.casefold() else super().parse(text)

    def ids(self, cover: Cover) -> Collection[int]:
        return cover.sets

    def allows(self, cover: Cover, chosen: set[int]) -> bool:
        return not cover.universe.difference(*(cover.sets[key] for key in chosen))

    def constrain(self, model: Any, cover: Cover, take: dict[int, Any]) -> None:
        for item in sorted(cover.universe):
            model.add_bool_or(take[key] for key, members in cover.sets.items() if item in members)

    def evaluate(self, cover: Cover, answer: Any) -> int | None:
        if answer == IMPOSSIBLE:
            return None if self.allows(cover, set(cover.sets)) else 0
        return super().evaluate(cover, answer)

    def canonical(self, answer: Any) -> Hashable:
        return answer if answer == IMPOSSIBLE else super().canonical(answer)

    def solve(self, cover: Cover) -> tuple[Any, bool]:
        return super().solve(cover) if self.allows(cover, set(cover.sets)) else (IMPOSSIBLE, True)


class Sum(NamedTuple):
    target: int
    numbers: dict[int, int]


class SubsetSum(SubsetTask):
    name = "subset-sum"
    category = "selection"
    statement = "List the ids of as many numbers as possible that add up to exactly the target."
    example = {"target": 3, "numbers": numbered([1, 3, 2])}, "[0, 2]"
    levels = by_level(
        numbers=[(5, 6), (5, 10), (8, 12), (12, 15), (15, 20)],
        planted=[(2, 3), (4, 8), (4, 8), (8, 12), (10, 15)],
        values=[(1, 3), (1, 5), (1, 10), (1, 15), (1, 15)],
    )

    def generate(self, rng: Random, numbers: Span, planted: Span, values: Span) -> Any:
        drawn = [rng.randint(*values) for _ in range(rng.randint(*numbers))]
        return {"target": sum(rng.sample(drawn, min(len(drawn), rng.randint(*planted)))), "numbers": numbered(drawn)}

    def read(self, question: Any) -> Sum:
        return Sum(whole(question["target"]), {key: whole(value) for key, value in by_id(question["numbers"]).items()})

    def describe(self, instance: Sum) -> str:
        numbers = listed(f"{key}: {value}" for key, value in instance.numbers.items())
        return f"Target {instance.target}. Numbers by id: {numbers}"

    def ids(self, instance: Sum) -> Collection[int]:
        return instance.numbers

    def allows(self, instance: Sum, chosen: set[int]) -> bool:
        return bool(chosen) and sum(instance.numbers[key] for key in chosen) == instance.target

    def constrain(self, model: Any, instance: Sum, take: dict[int, Any]) -> None:
        model.add_bool_or(take.values())
        model.add(sum(value * take[key] for key, value in instance.numbers.items()) == instance.target)


class Sack(NamedTuple):
    capacity: int
    weights: dict[int, int]
    values: dict[int, int]


def _knapsack_question(capacity: int, items: list[tuple[int, int]]) -> Any:
    return {"capacity": capacity, "items": numbered({"weight": weight, "value": value} for weight, value in items)}


class Knapsack(SubsetTask):
    name = "knapsack"
    category = "selection"
    statement = "List the ids of items with the most total value whose total weight is within the capacity."
    example = _knapsack_question(5, [(2, 4), (4, 5), (3, 6)]), "[0, 2]"
    levels = by_level(
        good=[(3, 3), (6, 10), (8, 12), (15, 25), (25, 35)],
        decoys=[(2, 2), (8, 15), (15, 25), (20, 35), (30, 45)],
        weights=[(1, 4), (5, 25), (20, 80), (50, 200), (50, 200)],
        value_per_weight=[(1.5, 2.3), (1.8, 2.5), (1.5, 2.0), (1.2, 1.6), (1.2, 1.6)],
        slack=[(1.1, 1.4), (1.1, 1.4), (1.05, 1.25), (1.02, 1.15), (1.02, 1.15)],
    )

    def generate(
        self,
        rng: Random,
        good: Span,
        decoys: Span,
        weights: Span,
        value_per_weight: tuple[float, float],
        slack: tuple[float, float],
    ) -> Any:
        """The good items all fit. Decoys tend to be heavier, and are worth a little less for their weight."""

        def item(heaviest: int, discount: float) -> tuple[int, int]:
            weight = rng.randint(weights[0], heaviest)
            return weight, max(1, round(weight * rng.uniform(*value_per_weight) * discount))

        items = [item(weights[1], 1) for _ in range(rng.randint(*good))]
        capacity = round(sum(weight for weight, _ in items) * rng.uniform(*slack))
        items += [item(weights[1] * 3 // 2, rng.uniform(0.6, 0.95)) for _ in range(rng.randint(*decoys))]
        return _knapsack_question(capacity, rng.sample(items, len(items)))

    def read(self, question: Any) -> Sack:
        items = by_id(question["items"])
        weights, values = ({key: whole(item[field]) for key, item in items.items()} for field in ("weight", "value"))
        return Sack(whole(question["capacity"]), weights, values)

    def describe(self, sack: Sack) -> str:
        items = (f"{key}: {weight}, {sack.values[key]}" for key, weight in sack.weights.items())
        return "\n".join([f"Capacity {sack.capacity}. Items as id: weight, value", *items])

    def ids(self, sack: Sack) -> Collection[int]:
        return sack.weights

    def worth(self, sack: Sack, item: int) -> int:
        return sack.values[item]

    def allows(self, sack: Sack, chosen: set[int]) -> bool:
        return bool(chosen) and sum(sack.weights[key] for key in chosen) <= sack.capacity

    def constrain(self, model: Any, sack: Sack, take: dict[int, Any]) -> None:
        model.add_bool_or(take.values())
        model.add(sum(weight * take[key] for key, weight in sack.weights.items()) <= sack.capacity)
