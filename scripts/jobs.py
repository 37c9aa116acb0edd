"""`rlreason` commands in real processes on loopback, for the soak and the tests of signals."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["rlreason.commands.train", "transformers.models.llama.modeling_llama", "torch.utils.tensorboard", "torch._dynamo"]
)
_PATIENCE = 300


class Job:
    """A command's processes, which are ended when the `with` block is left. They print to `log`.

    Args:
        launcher: `shell` starts one new interpreter, and Lightning starts the other ranks. `fork` and `slurm` start all
            ranks, from a process that has done the imports, with the variables of a plain launcher or of `srun`.
            Under `slurm`, a stand-in for `scontrol` notes its arguments in `requeued`.
        tee: Under `shell`, print through a `tee` in the same process group, as in `rlreason ... 2>&1 | tee log`.
    """

    def __init__(self, words: list[str], log: Path, ranks: int = 1, launcher: str = "fork", tee: bool = False) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("PL_", "SLURM_"))} | local
        words = [*words, f"--trainer.devices={ranks}"]
        self.log, self.requeued = log, log.with_suffix(".requeued")
        self._helpers: list[subprocess.Popen] = []
        if launcher == "shell":
            self._started: list[Any] = [self._from_shell(words, environment, tee)]
        else:
            place = self._slurm_place if launcher == "slurm" else self._plain_place
            arguments = [(words, environment | place(rank, ranks), log) for rank in range(ranks)]
            self._started = [_FORKS.Process(target=_run, args=each) for each in arguments]
            for process in self._started:
                process.start()
        self.pids = [process.pid for process in self._started]
        self._seen = {psutil.Process(pid) for pid in self.pids}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._look()
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for helper in self._helpers:
            helper.wait()

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert self._statuses() == [None] * len(self.pids) or condition(), f"it ended:\n{self.log.read_text()}"
            assert time.monotonic() < deadline, f"it hangs:\n{self.log.read_text()}"
            time.sleep(0.01)
        self._look()

    def wait(self, seconds: float = _PATIENCE) -> list[int]:
        """The exit status of each process that was started here. No process of the job may be left."""
        deadline = time.monotonic() + seconds
        while None in self._statuses() or any(map(_is_alive, self._seen)):
            assert time.monotonic() < deadline, f"left: {[*filter(_is_alive, self._seen)]}\n{self.log.read_text()}"
            self._look()
            time.sleep(0.1)
        return self._statuses()

    def _statuses(self) -> list[Any]:
        return [each.poll() if isinstance(each, subprocess.Popen) else each.exitcode for each in self._started]

    def _look(self) -> None:
        for process in list(self._seen):
            with suppress(psutil.NoSuchProcess):
                self._seen.update(process.children())

    def _from_shell(self, words: list[str], environment: dict[str, str], tee: bool) -> subprocess.Popen:
        with self.log.open("a") as stream:
            output = {"stdout": subprocess.PIPE if tee else stream, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(
                [sys.executable, "-m", "rlreason", *words], env=environment, process_group=0, **output
            )
            if tee:
                with process.stdout:
                    self._helpers = [
                        subprocess.Popen("tee", stdin=process.stdout, stdout=stream, process_group=process.pid)
                    ]
        return process

    def _plain_place(self, rank: int, ranks: int) -> dict[str, str]:
        return {"LOCAL_RANK": str(rank)} if ranks > 1 else {}

    def _slurm_place(self, rank: int, ranks: int) -> dict[str, str]:
        scontrol = self.log.with_suffix(".bin") / "scontrol"
        scontrol.parent.mkdir(exist_ok=True)
        scontrol.write_text(f'#!/bin/sh\necho "$@" >> "{self.requeued}"\n')
        scontrol.chmod(0o755)
        place = {"NTASKS": ranks, "NTASKS_PER_NODE": ranks, "PROCID": rank, "LOCALID": rank, "NODEID": 0}
        job = {"JOB_NAME": "job", "JOB_ID": 7, "RESTART_COUNT": int(self.requeued.exists())}
        variables = {f"SLURM_{name}": str(value) for name, value in (place | job).items()}
        return variables | {"PATH": f"{scontrol.parent}:{os.environ['PATH']}"}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _run(words: list[str], environment: dict[str, str], log: Path) -> None:
    import torch

    from rlreason.cli import main

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.argv = ["rlreason", *words]
    main()
