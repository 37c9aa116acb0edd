"""Every objective on two real processes under DDP and FSDP, against one."""

import pytest
import torch
from distributed_scenarios import Scenarios
from objective_scenarios import cases_for_ranks, outcome, resumable
from process_support import TESTS, free_port, started
from safetensors.torch import load_file
from support import assert_same

pytestmark = pytest.mark.multiprocess


def test_two_ranks_train_resume_and_export_as_one_does(tiny, tmp_path):
    single, teacher = Scenarios({"llama": tiny()}, tmp_path / "single"), tiny("qwen3", seed=1)
    expected = {name: outcome(single.fit(name, **case)) for name, case in cases_for_ranks(teacher).items()}
    expected["whole"] = outcome(resumable(single, "whole"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={free_port()}", TESTS / "objective_scenarios.py", tmp_path, tiny(), teacher]
    with started(torchrun + script) as process:
        assert process.wait(600) == 0

    for rank in (0, 1):
        for strategy, found in torch.load(tmp_path / f"results-{rank}.pt").items():
            for name, wanted in expected.items():
                for gradient, wanted_gradient in zip(found[name]["gradients"], wanted["gradients"], strict=True):
                    assert_same(gradient, wanted_gradient)
                assert_same(found[name]["weights"], wanted["weights"])
                for metrics, wanted_metrics in zip(found[name]["metrics"], wanted["metrics"], strict=True):
                    assert metrics == pytest.approx(wanted_metrics, rel=1e-4, abs=1e-5), (strategy, name)
            assert_same(found["resumed"]["weights"], found["whole"]["weights"], 0)
            assert_same(found["grown"]["weights"], expected["whole"]["weights"])
            assert found["shares"] == pytest.approx([0.5 if strategy == "fsdp" else 1] * 2, abs=0.01)

    shrunk = resumable(single, "shrunk", tmp_path / "fsdp/whole/checkpoints/step=000001.ckpt")
    assert_same(outcome(shrunk)["weights"], expected["whole"]["weights"])
    assert_same(*(load_file(tmp_path / name / "whole/model/model.safetensors") for name in ("fsdp", "single")))
