"""Running a check in a process of its own, so that a crash or a CUDA error spoils no other."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpu_checks.bench import Bench, Failed, Figures, Skipped

SCRIPTS = Path(__file__).resolve().parents[1]
# Not `-m`, under which this module would be loaded twice.
CHILD = "import sys; from gpu_checks.processes import serve; serve(sys.argv[1])"

Check = Callable[[Bench], Figures]


class Process:
    """Starts a check at once.

    With `own_group`, `kill` also ends whatever the check has started. Without it, the process ends with its parent's
    group.
    """

    def __init__(self, check: Check, bench: Bench, cache: Path | None = None, own_group: bool = False) -> None:
        self.folder = bench.folder()
        self.started = time.monotonic()
        (self.folder / "job").write_bytes(pickle.dumps((check, bench)))
        with (self.folder / "log").open("w") as log:
            self.child = subprocess.Popen(
                [sys.executable, "-c", CHILD, str(self.folder)],
                env=environment(bench.device, cache or bench.cache),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=own_group,
            )

    def has_ended(self) -> bool:
        return self.child.poll() is not None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def log(self) -> str:
        """Return the end of what the check printed."""
        return (self.folder / "log").read_text(errors="replace")[-4000:]

    def wait(self) -> Figures:
        """Wait for the check to end, and return its result."""
        status = self.child.wait()
        if status == 0 and (self.folder / "result").exists():
            result = json.loads((self.folder / "result").read_text())
        else:
            result = {"status": "failed", "reason": f"The process ended with status {status}."}
        return result | {"log": self.log()}


def environment(device: str, cache: Path) -> dict[str, str]:
    """Return the variables for a process that runs offline from this checkout, and compiles into `cache`."""
    paths = [str(SCRIPTS), str(SCRIPTS.parent), os.environ.get("PYTHONPATH", "")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    # TRL would take every GPU that it sees.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables["CUDA_VISIBLE_DEVICES"] = first_gpu if device == "cuda" else ""
    return os.environ | variables


def outcome(check: Check, bench: Bench) -> Figures:
    """Run a check in this process, and return its status with its figures."""
    try:
        return {"status": "passed", **check(bench)}
    except Skipped as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Failed as failure:
        return {"status": "failed", "reason": str(failure), **failure.figures}
    except Exception as error:
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def serve(folder: str) -> None:
    """Run the check that `Process` left in `folder`, and write its result there."""
    check, bench = pickle.loads(Path(folder, "job").read_bytes())
    Path(folder, "result").write_text(json.dumps(outcome(check, bench)))
    os._exit(0)  # an orderly exit takes seconds, and after a CUDA error it may hang
