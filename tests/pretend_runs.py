"""Runs on the pretend GPU, and the same runs on the CPU."""

from lightning.pytorch import Callback
from pretend_gpu import CPU, CUDA, pretend_gpu, trainer_arguments
from support import assert_same, fit


class Seen(Callback):
    """Where the weights were during training, and what validation sampled."""

    def __init__(self):
        self.devices, self.validated = set(), []

    def on_train_batch_end(self, trainer, module, *_):
        self.devices |= {weight.device for weight in module.parameters()}

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.validated += [sample.token_ids for group in outputs["groups"] for sample in group.samples]


def on_cpu(*arguments, callbacks=(), **options):
    seen = Seen()
    run = fit(*arguments, callbacks=[seen, *callbacks], **options)
    run.devices, run.validated = seen.devices, seen.validated
    return run


def pretended(*arguments, trainer=None, fast=True, interpreted=False, **options):
    with pretend_gpu(interpreted):
        run = on_cpu(*arguments, trainer=trainer_arguments() | (trainer or {}), **options)
    assert run.devices == {CUDA}
    assert {policy.fast for policy in (run.module.policy, run.module.reference) if policy} == {fast}
    return run


def assert_same_training(run, expected, tolerance=2e-5):
    assert expected.devices == {CPU}
    assert run.tokens == expected.tokens
    for actual, wanted in zip(run.gradients, expected.gradients, strict=True):
        assert_same(actual, wanted, tolerance)
