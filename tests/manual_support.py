"""Reading the manual's examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SMALL = [
    "--model.max_new_tokens=4",
    "--model.validation.max_new_tokens=4",
    "--data.val_limit=2",
    "--data.prompts_per_step=2",
]
SMALL += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]


def blocks(page, section=None):
    """The language and the text of each fenced block on the page, or in one of its sections."""
    text = page.read_text()
    if section:
        (text,) = re.findall(rf"(?ms)^## {section}$(.*?)(?=^## |\Z)", text)
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def examples(stem):
    """What the page's Python snippets define."""
    names = {"__name__": "example"}
    for language, text in blocks(ROOT / f"docs/{stem}.md"):
        if language == "python":
            exec(text, names)
    return names
