"""`rlreason recipes`"""

from rlreason.commands.parsing import Parser
from rlreason.settings import find_config, shipped_configs


def recipes(options: list[str]) -> None:
    parser = Parser(prog="rlreason recipes", description="Use one with: rlreason fit --config NAME")
    parser.add_argument("name", nargs="?", help="print this one; without a name, list them all")
    name = parser.parse_args(options).name
    if name:
        print(find_config(name).read_text(), end="")
    else:
        for name, path in shipped_configs().items():
            summary = path.read_text().splitlines()[0].removeprefix("# ")
            print(f"{name:28}{summary}")
