"""Starting runs in processes of their own, on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
from support import assert_same, plain_model, read_lines, read_metrics, write_rows

TESTS = Path(__file__).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextmanager
def started(arguments, **environment):
    """A process group of its own, which is ended whatever the test does."""
    local = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    local["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS.parent)])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PL_", "MASTER_"))}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=inherited | local | environment, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()


def fit_options(tiny, tmp_path, folder, steps):
    model = {
        "name": tiny(),
        "rewards": "[support:scattered]",
        "group_size": 4,
        "max_new_tokens": 12,
        "optimizer": "sgd",
        "learning_rate": 0.01,
    }
    return [
        "fit",
        *(f"--model.{name}={value}" for name, value in model.items()),
        *(f"--data.train={write_rows(tmp_path / 'rows.jsonl')}", "--data.prompts_per_step=3"),
        *(
            "--trainer.accelerator=cpu",
            f"--trainer.max_steps={steps}",
            f"--trainer.default_root_dir={tmp_path / folder}",
        ),
    ]


def assert_same_runs(folder, other):
    assert read_lines(folder / "samples.jsonl") == read_lines(other / "samples.jsonl")
    assert [row["step"] for row in read_metrics(folder)] == [row["step"] for row in read_metrics(other)]
    assert_same(plain_model(folder / "model").state_dict(), plain_model(other / "model").state_dict(), 1e-5)
