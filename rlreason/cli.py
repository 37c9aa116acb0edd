"""The `rlreason` command. Each subcommand is imported only when it runs, so that `--help` answers at once."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from rlreason import __version__
from rlreason.errors import RLReasonError, printable, require, suggestion

_COMMANDS = {
    "fit": ("train", "train a model"),
    "validate": ("train", "evaluate a model, an adapter or a checkpoint"),
    "export": ("export", "turn a checkpoint into a Hugging Face folder"),
    "inspect": ("check", "print a file's problems as they are read"),
    "score": ("check", "score a file's completions with the rewards"),
    "probe": ("probe", "say which parts of the fast path a model takes"),
    "report": ("report", "draw and compare runs"),
    "recipes": ("recipes", "list the shipped configurations, or print one"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    listing = "\n".join(f"  {name:10}{summary}" for name, (_, summary) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="rlreason",
        usage="rlreason COMMAND [options]",
        description=f"Teach language models to reason, by RL with verifiable rewards.\n\ncommands:\n{listing}",
        epilog="`rlreason COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rlreason {__version__}")
    command, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command.startswith("-"):
        parser.parse_args([command])
    logger = logging.getLogger("rlreason")
    logger.setLevel(logging.INFO if _rank() == 0 else logging.WARNING)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    try:
        require(command in _COMMANDS, f"There is no command '{command}'. {suggestion(command, _COMMANDS)}")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(import_module(f"rlreason.commands.{_COMMANDS[command][0]}"), command)(options)
    except RLReasonError as error:
        _say(f"error on rank {_rank()}" if _rank() else "error", error)
        sys.exit(2)
    except BrokenPipeError:  # such as after `rlreason inspect FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _rank() -> int:
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK") or 0)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    if _rank() == 0:
        _say("warning", message)


def _say(kind: str, message: object) -> None:
    """One line, in which text from a file or a model cannot control the terminal."""
    line = " ".join(part.strip() for part in str(message).split("\n"))
    print(f"{kind}: {printable(line)}", file=sys.stderr)
