"""Time softmaxx beside its peers. Cells are microseconds, with the worst error in ULP in brackets."""

import argparse
import os
from pathlib import Path

from tqdm import tqdm

from benchmarks import memory, report, soak, startup, timing
from benchmarks.cases import SUITES

TABLES = {
    "memory": memory.table,
    "linear-memory": memory.linear_table,
    "attention-memory": memory.attention_table,
    "startup": startup.table,
    "soak": soak.table,
}
DOCS = Path(__file__).parents[1] / "docs"


def main():
    known = [*SUITES, *TABLES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"by default all of: {', '.join(known)}")
    parser.add_argument("--write", action="store_true", help="update the tables and the plot in docs/")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(known):
        parser.error(f"no such suite: {', '.join(unknown)}")
    for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # these would hold a peer back
        os.environ.pop(variable, None)

    names = options.suites or known
    with tqdm(total=sum(len(SUITES[name].cases) for name in names if name in SUITES), unit="case") as progress:
        for name in names:
            results = timing.measure(SUITES[name], progress) if name in SUITES else None
            table = report.table(results) if results else TABLES[name]()
            progress.write(f"## {name}\n\n{table}\n")
            if options.write:
                for page in DOCS.glob("speed*.md"):
                    report.replace_section(page, name, table)
            if options.write and name == "softmax":
                report.plot(results, DOCS / "speed.png")


if __name__ == "__main__":
    main()
