"""`rlreason probe`: which parts of the fast path a model takes."""

from typing import Literal

import torch

from rlreason.commands.parsing import Parser
from rlreason.errors import out_of_memory_advice
from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.fast.probe import PARTS
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.runtime.precision import default_precision


def probe(options: list[str]) -> None:
    parser = Parser(prog="rlreason probe", description="Load a model, and compare each fast part with its own passes.")
    parser.add_argument("name", type=str, nargs="?", help="anything that --model.name takes")
    parser.add_argument("--model.name", type=str | None, help="the same, as in fit")
    parser.add_argument("--model.revision", type=str | None, help="as in fit")
    parser.add_argument("--model.quantization", type=Literal["nf4"] | None, help="as in fit")
    parser.add_argument("--model.trust_remote_code", type=bool, default=False, help="as in fit")
    parser.add_argument(
        "--trainer.precision", type=Literal["32-true", "bf16-mixed", "bf16-true"] | None, help="as in fit"
    )
    settings = parser.parse_args(options)
    given = {name: value for name, value in vars(settings.model).items() if value}
    source = ModelSource(given.pop("name", settings.name or ""), **given)
    source.check()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = settings.trainer.precision or default_precision()
    with out_of_memory_advice("loading", "the precision with --trainer.precision bf16-true, or set model.quantization"):
        policy = Policy(PromptEncoder(source), device, precision, frozen=True)
    for obstacles, where in zip(policy.obstacles, ("", " with images"), strict=False):
        for part in PARTS:
            verdict = f"plain, because {obstacles[part]}" if part in obstacles else "fast"
            print(f"{part}{where}: {verdict}")
    if policy.mixers and policy.route().packs:
        runs = "once for its group" if all(mixer.can_fork for mixer in policy.mixers) else "again for each completion"
        print(f"recurrent layers: in training a prompt runs {runs}")
