"""Options that make a run misbehave."""

import json
from pathlib import Path

TROUBLE = Path(__file__).with_name("trouble.py")


def misbehave(hook, how, ranks=(0, 1)):
    arguments = {"hook": hook, "how": how, "ranks": ranks}
    return f"--trainer.callbacks={json.dumps([{'class_path': 'trouble.Misbehave', 'init_args': arguments}])}"
