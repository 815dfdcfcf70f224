"""Time and peak memory of `stridewise check` at two sizes, each in a process of its own. Both should grow linearly.

python benchmarks/checking.py                  JSON Lines, 100,000 and 1,000,000 rows
python benchmarks/checking.py --format csv
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def records(count):
    for n in range(count):
        a, b = n, n * 7 % 997
        yield {"question": f"A shop has {a} pears and is sent {b} more. How many has it now?", "answer": str(a + b)}


def write(path, count):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(records(count))
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))


def measure(path, count):
    """Seconds and peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "stridewise", "check", "--data", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    if status or report["problems"] != count:
        sys.exit(f"check did not find {count:,} problems: {report}")
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    print(f"{'rows':>10} {'seconds':>8} {'us/row':>7} {'peak MiB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"problems.{arguments.format}"
        for count in arguments.rows:
            write(path, count)
            seconds, peak = measure(path, count)
            print(f"{count:>10,} {seconds:>8.1f} {seconds / count * 1e6:>7.1f} {peak:>9.0f}", flush=True)


if __name__ == "__main__":
    main()
