import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_oldest_requirements_are_the_declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"^EXTRAS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split(",")
    extras.append("torchvision")  # only the oldest environment has it
    declared = project["dependencies"] + [
        line for extra in extras if extra != "dev" for line in project["optional-dependencies"][extra]
    ]
    floors = [re.sub(r"(?:\[\w+\])?>=([\d.]+).*", r"==\1", line) for line in declared]
    lines = (ROOT / "requirements/oldest.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == sorted(floors)
