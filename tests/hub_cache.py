"""A local cache of the hub's models."""

import shutil
from pathlib import Path

from huggingface_hub import constants

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


def publish(cache, repository, branch, folder):
    root = Path(cache, f"models--{repository.replace('/', '--')}")
    shutil.copytree(folder, root / "snapshots" / COMMITS[branch])
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / branch).write_text(COMMITS[branch])


def offline_cache(monkeypatch, folder):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder
