"""Meeting scheduling."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import combinations
from random import Random
from typing import Any, NamedTuple

from rlreason.tasks.answers import parse_rows
from rlreason.tasks.base import Span, Task, by_level
from rlreason.tasks.fields import by_id, listed, numbered, whole, wholes
from rlreason.tasks.solver import cp_model, search

Schedule = list[list[int]]  # rows of meeting, room, start
NINE_O_CLOCK, SLOT = 540, 30  # in minutes


class Meeting(NamedTuple):
    attendees: list[int]
    duration: int


class Office(NamedTuple):
    meetings: dict[int, Meeting]
    windows: dict[int, list[Span]]  # when each person is free
    seats: dict[int, int]  # of each room


def _question(meetings: list[Meeting], windows: list[list[list[int]]], seats: list[int]) -> Any:
    return {
        "meetings": numbered(meeting._asdict() for meeting in meetings),
        "attendee_availability": numbered(windows),
        "rooms": numbered(seats),
    }


class MeetingSchedule(Task):
    name = "meeting-schedule"
    category = "schedule"
    statement = (
        "List (meeting, room, start minute) to seat the most attendees in all. A meeting needs enough seats and must "
        "lie within one free window of each attendee. No room or person has two at once. Hold each at most once."
    )
    example = _question([Meeting([0, 1], 60)], [[[540, 660]], [[600, 720]]], [2]), "[(0, 0, 600)]"
    levels = by_level(
        meetings=[(2, 2), (4, 5), (5, 6), (6, 7), (8, 10)],
        people=[(2, 2), (3, 5), (4, 6), (5, 7), (7, 9)],
        rooms=[(1, 2), (3, 4), (4, 5), (5, 6), (6, 7)],
        attendees=[(1, 2), (2, 3), (2, 4), (2, 4), (2, 5)],
        hours=[3, 8, 8, 8, 8],
    )

    def generate(self, rng: Random, meetings: Span, people: Span, rooms: Span, attendees: Span, hours: int) -> Any:
        staff, slots = range(rng.randint(*people)), 2 * hours

        def free_windows() -> list[list[int]]:
            """A day that may start late and end early, with a break if it is long."""
            bounds = [rng.randint(0, slots // 5), slots - rng.randint(0, slots // 5)]
            if bounds[1] - bounds[0] >= 8:
                pause = rng.randint(bounds[0] + 2, bounds[1] - 4)
                bounds[1:1] = [pause, pause + rng.randint(1, 2)]
            minutes = [NINE_O_CLOCK + SLOT * bound for bound in bounds]
            return [minutes[index : index + 2] for index in range(0, len(minutes), 2)]

        wanted = [
            Meeting(sorted(rng.sample(staff, min(len(staff), rng.randint(*attendees)))), SLOT * rng.randint(1, 3))
            for _ in range(rng.randint(*meetings))
        ]
        seats = [attendees[1], *(rng.randint(*attendees) for _ in range(rng.randint(*rooms) - 1))]
        return _question(wanted, [free_windows() for _ in staff], rng.sample(seats, len(seats)))

    def read(self, question: Any) -> Office:
        meetings = by_id(question["meetings"])
        free = by_id(question["attendee_availability"])
        office = Office(
            {key: Meeting(wholes(row["attendees"]), whole(row["duration"])) for key, row in meetings.items()},
            {person: [(start, end) for start, end in map(wholes, windows)] for person, windows in free.items()},
            {room: whole(seats) for room, seats in by_id(question["rooms"]).items()},
        )
        for key, (attendees, duration) in office.meetings.items():
            if not (duration and 0 < len(attendees) == len(free.keys() & attendees)):
                raise ValueError(f"meeting {key} needs a duration, and distinct attendees whose availability is given")
        return office

    def describe(self, office: Office) -> str:
        lines = [
            f"Meeting {key}: {m.duration} minutes, people {listed(m.attendees)}" for key, m in office.meetings.items()
        ]
        lines += [f"Person {key} free: {listed(f'{a}-{b}' for a, b in free)}" for key, free in office.windows.items()]
        return "\n".join(lines + [f"Room {room}: {seats} seats" for room, seats in office.seats.items()])

    def parse(self, text: str) -> Schedule | None:
        rows = parse_rows(text)
        return rows if rows is not None and all(len(row) == 3 for row in rows) else None

    def evaluate(self, office: Office, answer: Schedule) -> int | None:
        if len(office.meetings.keys() & {key for key, _, _ in answer}) < len(answer):
            return None
        held = []
        for key, room, start in answer:
            attendees, duration = office.meetings[key]
            free = all(any(a <= start <= b - duration for a, b in office.windows[person]) for person in attendees)
            if not free or office.seats.get(room, 0) < len(attendees):
                return None
            held.append((start, start + duration, {("room", room), *attendees}))
        if any(a < d and c < b and needs & others for (a, b, needs), (c, d, others) in combinations(held, 2)):
            return None
        return sum(len(office.meetings[key].attendees) for key, _, _ in answer)

    def canonical(self, answer: Schedule) -> Hashable:
        return tuple(sorted(map(tuple, answer)))

    def solve(self, office: Office) -> tuple[Schedule, bool]:
        model, domain = cp_model().CpModel(), cp_model().Domain
        starts, bookings = {}, defaultdict(list)
        placed: dict[tuple[int, int], Any] = {}  # whether a meeting is in a room
        for key, (attendees, duration) in office.meetings.items():
            possible = domain.all_values()
            for person in attendees:
                windows = [[a, b - duration] for a, b in office.windows[person] if a + duration <= b]
                possible = possible.intersection_with(domain.from_intervals(windows))
            if possible.is_empty():
                continue
            start = starts[key] = model.new_int_var_from_domain(possible, "")
            held = model.new_bool_var("")
            rooms = {room: model.new_bool_var("") for room, seats in office.seats.items() if seats >= len(attendees)}
            model.add_exactly_one(~held, *rooms.values())
            placed |= {(key, room): there for room, there in rooms.items()}
            needs = [(person, held) for person in attendees] + [
                (("room", room), there) for room, there in rooms.items()
            ]
            for resource, needed in needs:
                bookings[resource].append(model.new_optional_fixed_size_interval_var(start, duration, needed, ""))
        for intervals in bookings.values():
            model.add_no_overlap(intervals)
        model.maximize(sum(len(office.meetings[key].attendees) * there for (key, _), there in placed.items()))
        solver, proved = search(model, linearization_level=0)
        return [
            [key, room, solver.value(starts[key])] for (key, room), on in placed.items() if solver.value(on)
        ], proved
