"""Draw one picture of each vision task, as the manual shows them."""

import argparse
from pathlib import Path

from rlreason.tasks import generate_problems
from rlreason.tasks.catalogue import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", default="easy")
    parser.add_argument("--folder", type=Path, default=Path("docs/images/tasks"))
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for task in TASKS.values():
        if task.vision_levels:
            (draw,) = generate_problems(task.name, split="val", level=arguments.level, vision=True)[0].images
            draw().quantize(16).save(arguments.folder / f"{task.name}.png", optimize=True)


if __name__ == "__main__":
    main()
