"""Dealing problems to ranks, and groups whose tokens lie in a flat tensor."""

import copy
import pickle

from lightning.pytorch import Callback
from support import fit

from rlreason.callbacks import SampleLog, TrainingMetrics, Watchdog
from rlreason.collect.shares import deal
from rlreason.problem import Episode, Problem
from rlreason.rollout import Group, Outline, Prompt, Sample, flatten

SAMPLES = [
    Sample([0, 5, 2**31 - 1], [-0.5, -0.25, -8.0], truncated=True),
    Sample([7, 0, 3, 0], [-1.0, 0.0, 0.0, -2.0], False, [True, False, False, True], Episode(calls=1)),
    Sample([4], [-0.125], False, [True], Episode()),
]


def test_a_group_gives_back_its_samples_and_is_copied_without_its_tokenizer():
    outlines = list(map(Outline.of, SAMPLES))
    group = Group(Problem("?"), Prompt([1, 2]), outlines, [], flatten(SAMPLES), lambda each: str(each.token_ids[0]))
    assert [outline[:4] for outline in outlines] == [(3, 3, -8.75, True), (4, 2, -3, False), (1, 1, -0.125, False)]
    for each in (copy.deepcopy(group), pickle.loads(pickle.dumps(group)), group):
        assert each.samples == SAMPLES
        assert each.texts == ["0", "7", "4"]
        assert [row.tolist() for row in each.tensors(1)] == [[7, 0, 3, 0], [-1, 0, 0, -2], [True, False, False, True]]


def test_a_step_makes_lists_and_texts_only_of_the_groups_that_are_logged(tiny, tmp_path):
    class Look(Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.made = [{"samples", "texts"} & vars(group).keys() for group in outputs["rollout"].groups]

    fit(tiny(), tmp_path, callbacks=[TrainingMetrics(), Watchdog(), SampleLog(groups=1), look := Look()])
    assert look.made == [{"samples", "texts"}, set(), set()]


def test_every_rank_gets_the_same_mixture_of_data_sets_and_prompt_lengths():
    # Dealt in turn, one rank would get all of the proofs.
    problems = [Problem("x" * length, source=source) for length in (1, 2, 3, 4) for source in ("proofs", "sums")]
    assert deal(problems, 2) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert deal(problems[:1], 3) == [[0], [], []]
