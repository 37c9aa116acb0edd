import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import only from earlier rows, and from itself.
LAYERS = [
    ["errors", "problem", "functional", "intervals", "batching"],
    ["imports", "settings", "rollout", "distributed", "checkpoint", "metrics", "loss"],
    ["report", "rewards", "tasks", "advantage", "policy", "optimization", "strategy"],
    ["data", "sampling", "group_loss", "loop"],
    ["collect", "update"],
    ["module", "callbacks"],
    ["commands"],
    ["cli"],
    ["__main__", "__init__"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
FILES = sorted([*ROOT.glob("rlreason/**/*.py"), *ROOT.glob("callbacks/*.py")])


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                package, _, rest = ".".join(filter(None, [getattr(node, "module", None), alias.name])).partition(".")
                if package == "rlreason" and rest != "__version__":
                    yield rest.partition(".")[0]


@pytest.mark.parametrize("part", HEIGHT)
def test_imports_point_one_way(part):
    files = [file for file in FILES if part_of(file) == part]
    assert files
    assert {other for file in files for other in imported_parts(file) if HEIGHT[other] >= HEIGHT[part]} <= {part}


def test_every_file_has_a_layer():
    assert set(map(part_of, FILES)) == set(HEIGHT)


def part_of(file):
    first, second, *_ = file.relative_to(ROOT).with_suffix("").parts
    return second if first == "rlreason" else first
