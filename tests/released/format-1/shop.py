"""The tool and the format of calls that the run `tools-lag` names."""


def reverse(text: str) -> str:
    """Spell a text backwards.

    Args:
        text: Any.
    """
    return text[::-1]


def calls_on_a_digit(text):
    calls = [{"name": "reverse", "arguments": {"text": text}}] if any(map(str.isdigit, text)) else []
    return {"content": text, "tool_calls": calls}
