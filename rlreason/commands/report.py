"""`rlreason report`"""

import warnings
from pathlib import Path

from rlreason.commands.parsing import Parser
from rlreason.errors import RLReasonError, printable


def report(options: list[str]) -> None:
    parser = Parser(prog="rlreason report", description="Draw and compare runs, finished or not.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder that holds several")
    parser.add_argument("--output", default="report", metavar="FOLDER", help="to write in")
    settings = parser.parse_args(options)

    from rlreason.report import group_runs, load_runs
    from rlreason.report.page import summary, write_report

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        groups = group_runs(load_runs(*settings.runs))
        try:
            page = write_report(groups, Path(settings.output), caught)
        except OSError as error:
            raise RLReasonError(f"Cannot write {settings.output}: {error}. Choose another --output.") from error
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        warnings.warn(message, stacklevel=1)
    rows = summary(groups)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"\nThe report is {printable(page)}, and its figures lie beside it.")
