"""Telling a unit, which may be left out, from whatever else follows a value."""

import re

from rlreason.rewards.maths.notation import UPRIGHT, UPRIGHT_END, is_word

PERCENT = "%"
TIMES_OF_DAY = ("am", "pm")
BASE = "base "

# On each line, the spellings of one unit. Plurals and dots are left out.
_UNITS = """
    m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre, nm nanometer nanometre,
    dm decimeter decimetre, μm micrometer micrometre, in inch, ft foot feet, yd yard, mi mile, ha hectare, acre,
    g gram, kg kilogram, mg milligram, lb lbs pound £, oz ounce, ton, tonne, mol mole,
    L l liter litre, mL ml milliliter millilitre, gal gallon, cc, cup, pint, quart,
    s sec secs second, ms millisecond, min mins minute, h hr hrs hour, day, week, month, yr yrs year, mph, kph kmph,
    ° deg degree, rad radian, C celsius, F fahrenheit, K kelvin, % percent pct, unit,
    N newton, kN, J joule, kJ, cal calorie, kcal, eV, keV, MeV, W watt, kW, kWh, V volt, mV, kV, A amp ampere, mA,
    Ω ohm, Hz hertz, kHz, MHz, GHz, Pa pascal, kPa, MPa, atm, dB, rpm, KB, MB, GB,
    $ dollar USD, € euro EUR, ¥ yen yuan 元, ₹ rupee, ¢ cent, pence, oclock,
    米, 厘米, 分米, 毫米, 千米 公里, 平方米, 平方厘米, 平方分米, 立方米, 立方厘米, 立方分米, 克, 千克, 吨, 升, 毫升,
    度, 年, 岁, 天, 小时, 分钟, 秒, 个, 人, 名, 种, 次, 只, 本, 条, 张, 辆, 件, 棵, 页
"""
_NAMES = {name: names.split()[0] for names in _UNITS.split(",") for name in names.split()}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_STAND_ALONE = {"each", "more", "fewer"}  # as in "how many more?"
_BASES = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
_NEVER_VARIABLES = {"cm", "km", "kg", "mm", "ft", "mph", "°", "%"}
_PLURALS = {"people", "children", "men", "women", "fish", "sheep", "deer", "mice", "geese", "teeth", "dice"}
_HEDGES = """
    or nor and either neither both but not no never maybe perhaps possibly probably otherwise else unless except if
    wrong incorrect false alternatively also versus vs guess
"""
_OPERATIONS = """
    plus minus times over under above below less least most than negative squared cubed factorial root power
    double doubled twice triple tripled half halves quarter dozen gross score grand lakh crore mil myriad imaginary
    zero one two three four five six seven eight nine ten eleven twelve third fifth eighth ninth twelfth
    hundred thousand mille millones millionen milliard mln bln mio cos tau phi upwards onwards
"""
_HEDGE = re.compile(rf"(?i)(?<![a-z\\])(?:{'|'.join(_HEDGES.split())})(?![a-z])|[?或]")
_OPERATION = re.compile(
    rf"(?i)(?:{'|'.join(_OPERATIONS.split())}|\w+(?:teen|illion)|(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ie))(?:th)?s?"
)
_TOKEN = re.compile(r"[^\W\d_]+|[°%€£¥₹¢/]|\^\s*\{?-?[1-3]\}?|\\cdot|(?<=[a-z])[.-](?!\d)|\s+")
_VALUE_ENDS = re.compile(rf"[\d}})!]|\\pi(?![a-zA-Z])|[a-zA-Z](?=\s*{UPRIGHT})")
_UPRIGHT_OR_SCALE = re.compile(rf"{UPRIGHT}[^{UPRIGHT_END}]*|(?:°|degrees)\s*[CFK]")
_LONE_LETTER = re.compile(r"(?<![a-zA-Z/])[a-zA-Z](?![a-zA-Z/])")
_CURRENCY = re.compile(r"([+-]?)\s*\\?([$€£¥₹])\s*(.+)")
_IN_BASE = re.compile(
    r"(?:(-?[\d.]+|\d[\dA-F]+(?=\s*_\s*\{?\s*1[1-6]\b))|\(([\d.]+)\))\s*(?:_\s*\{?|\(?\s*base\s)\s*"
    rf"(\d+|{'|'.join(_BASES)})\s*[)}}]?"
)
_ORDINAL = re.compile(
    r"(\d+)\s*\^?\s*\{?\s*(?:th|(?<=\s)(?:st|nd|rd)|(?<=1)st|(?<=2)nd|(?<=3)rd)\s*\}?(?:\s+(?:grade|place|term|day))?"
)
_LONGEST = 60  # characters


def split_unit(text: str) -> tuple[str, str]:
    """The value of respelt text, and one spelling of its unit; empty if it has none."""
    if money := _CURRENCY.fullmatch(text):
        currency = _NAMES[money[2]]
        value, unit = split_unit(money[1] + re.sub(r"\s*/(?=\s*[a-z]{2})", " per ", money[3]))
        return value, unit if unit.startswith(currency) else f"{currency} {unit}".strip()
    if numeral := _IN_BASE.fullmatch(text):
        digits, base = filter(None, numeral.groups())
        base = base if base.isdigit() else str(_BASES.index(base) + 2)
        return digits, "" if base == "10" else BASE + base
    if time := re.fullmatch(r"(?i)(\d+:\d\d|\d+(?=\s))\s*([ap])\.?\s*m\.?", text):
        return time[1], f"{time[2].lower()}m"
    if ordinal := _ORDINAL.fullmatch(text):
        return ordinal[1], "th"
    for end in _VALUE_ENDS.finditer(text, max(0, len(text) - _LONGEST)):
        value, rest = text[: end.end()], text[end.end() :]
        if trailing := _unit(value, rest):
            return value, trailing
    return text, ""


def units_agree(first: str, second: str) -> bool:
    """One may say more than the other, as in `feet tall`, `red apples` and `$ per hour`, but not name another unit."""
    short, long = sorted((first.split(), second.split()), key=len)
    if short == long:
        return True
    if len(short) == 1 and short[0] in "$€¥₹" and long[:2] == [*short, "/"]:
        return True
    if short and long[: len(short)] == short:
        return all(map(_is_plain_word, long[len(short) :]))
    return bool(short) and long[-len(short) :] == short and all(map(_is_plain_word, long))


def _is_plain_word(part: str) -> bool:
    return part.isalpha() and part not in _NAMES


def hedges(text: str) -> bool:
    """Whether the text doubts, denies or offers an alternative."""
    return bool(_HEDGE.search(text))


def _unit(value: str, text: str) -> str | None:
    """A few words, of which one is a known unit or names things that are counted, and none bears on the value."""
    text = re.sub(r"^(\s+)\((.*)\)$", r"\1\2", text).replace(r"\$", "dollar").replace(r"\Omega", "ohm")
    text = re.sub(r"(?<=[a-z]) (?:an?|each) (?=[a-z]{3})", " per ", text).replace("o'clock", "oclock")
    text = re.sub(r"([a-zA-Z]+) (squared|cubed)\b", _raised, text)
    tokens = [token for token in _TOKEN.findall(text) if token.strip().strip(".-")]
    if not tokens or _TOKEN.sub("", text) or tokens[0][0] in "^/\\" or tokens[-1] in ("/", r"\cdot") or hedges(text):
        return None
    names = [token for token in tokens if token[0] not in "^/\\" and token not in ("per", "of", *_POWERS)]
    if not 0 < len(names) <= 3 or (names[0] == "°" and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)):
        return None
    if _LONE_LETTER.search(_UPRIGHT_OR_SCALE.sub(" ", text)) or not _starts_as_unit(value, text, tokens):
        return None
    others = [name for name in names if _known(name) is None]
    if names[0] == "K" and names[1:] and "/" not in tokens:  # thousands
        return None
    counted = names in (["times"], ["quarters"])
    if not counted and any(len(name) < 3 or not name.isascii() or _OPERATION.fullmatch(name) for name in others):
        return None
    is_of_a_thing = (value == "1" or tokens[:2] == ["of", "the"]) and is_word(names[-1])
    if others == names and not (any(map(_is_plural, names)) or is_of_a_thing or names[-1] in _STAND_ALONE):
        return None
    return _spelling(tokens)


def _raised(match: re.Match[str]) -> str:
    return f"{match[1]}^{2 if match[2] == 'squared' else 3}" if _known(match[1]) else match[0]


def _starts_as_unit(value: str, text: str, tokens: list[str]) -> bool:
    """Outside `\\text`, `2m`, `2 m` and `2mg` are products, and `2 mg`, `2 m/s`, `2cm` and `2 metres` are measures."""
    first = tokens[0]
    if re.fullmatch("[a-zA-Z]", first) and _LONE_LETTER.search(value):
        return False  # among variables, an upright letter may be one more
    if UPRIGHT in text.partition(first)[0] or first in _NEVER_VARIABLES or not first.isascii():
        return True
    if len(first) > 3 and is_word(first):
        return text[0] == " " or _known(first) is not None
    return text[0] == " " and (len(first) > 1 or "/" in tokens) and bool(re.fullmatch(r"-?[\d.]+", value))


def _known(name: str) -> str | None:
    lower = name.lower()
    spellings = (name, lower, lower.removesuffix("s"), lower.removesuffix("es")) if len(name) > 3 else (name,)
    return next((_NAMES[spelling] for spelling in spellings if spelling in _NAMES), None)


def _is_plural(name: str) -> bool:
    if name.lower() in _PLURALS or re.fullmatch("[A-Z]{2,}s", name):
        return True
    return len(name) > 3 and is_word(name) and bool(re.search("[^su]s$", name))


def _spelling(tokens: list[str]) -> str:
    """`square feet per second` and `ft^{2}/s` are both `ft ^2 / s`."""
    parts, power = [], ""
    for token in tokens:
        if token in _POWERS:
            power = _POWERS[token]
        elif token[0] == "^":
            parts.append(re.sub(r"[\s{}]", "", token))
        elif token != r"\cdot":
            parts += ["/" if token == "per" else _known(token) or token.lower().removesuffix("s"), power]
            power = ""
    spelling = " ".join(filter(None, parts))
    return {"mph": "mi / h", "kph": "km / h"}.get(spelling, spelling)
