"""Time facetrec and its peers on this machine, and print each ratio as a table and as JSON.

python -m benchmarks.speed [PART ...] [--json FILE] [--bench ../shared/bench] [--work DIRECTORY]
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.speed import commands, growth, serving, training
from benchmarks.speed.comparison import TABLE_HEADER, Comparison
from benchmarks.speed.workbench import Workbench

PARTS: dict[str, Callable[[Workbench], Iterator[Comparison]]] = {
    "scale": growth.measure_scaling,  # first, since a child's peak memory starts at this process's current size
    "nights": commands.measure_incremental_run,
    "serving": serving.measure_serving,
    "catalogue": serving.measure_large_catalogue,
    "training": training.measure_maint_training,
    "ratings": training.measure_mamf_training,
    "ingest": commands.measure_ingest,
    "demo": commands.measure_demo,
    "retailrocket": commands.measure_retailrocket,
    "beauty": commands.measure_beauty,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"by default, all of {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--bench", type=Path, default=Path(__file__).parents[3] / "shared" / "bench")
    parser.add_argument("--work", help="the parent of the temporary directory for the generated data and the runs")
    arguments = parser.parse_args()
    for part_name in arguments.parts:
        if part_name not in PARTS:
            parser.error(f"unknown part {part_name!r}; expected one of {', '.join(PARTS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not arguments.bench.is_dir():
        print(f"{arguments.bench} doesn't exist, so only generated data is timed.", file=sys.stderr)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    comparisons = []
    failed_parts = []
    with tempfile.TemporaryDirectory(dir=arguments.work) as work_directory:
        workbench = Workbench(Path(work_directory), arguments.bench.resolve())
        for part_name in arguments.parts or PARTS:
            try:
                for comparison in PARTS[part_name](workbench):
                    print(comparison, file=sys.stderr)
                    comparisons.append(comparison)
            except Exception:  # the other parts take hours, and their results must not be lost
                traceback.print_exc()
                failed_parts.append(part_name)
            rows = [comparison.to_dict() for comparison in comparisons]
            report = {"cores": os.cpu_count(), "rows": rows, "runs": workbench.run_records}
            arguments.json.write_text(json.dumps(report, indent=1))
    print(TABLE_HEADER, *comparisons, sep="\n")
    print(f"\nThe same as JSON, with each step's seconds: {arguments.json}")
    if failed_parts:
        sys.exit(f"These parts failed: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main()
