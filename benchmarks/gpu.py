"""Run the CUDA tests, then time a step beside TRL and vLLM, with this Python's own torch and no network.

`make gpu` runs this. Libraries that this Python lacks come from the folder that `make wheels` filled. They go into a
temporary folder, so the environment is not changed. The results are printed as one Markdown table. Arguments that
are not listed here go to step.py. The exit status is 1 if a test or a run failed.

The Python needs torch 2.11 and transformers 5.17 or later, accelerate, NumPy, SciPy, SymPy, Pillow and pyarrow, and for
TRL pandas. vLLM is used only if it is there. Random weights almost never end a response, so the timing says nothing of
responses of different lengths.

    python benchmarks/gpu.py                   Qwen2.5-1.5B's shape, with full weights
    python benchmarks/gpu.py --lora 16         the same with LoRA, for a smaller card
    python benchmarks/gpu.py --rehearse        the same path on the CPU, with a tiny shape
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from gpu_table import read_tests, table

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--disable-pip-version-check"]
WORKLOAD = "--shape qwen2.5-1.5b --prompts 16 --tokens 1024 --temperature 1 --trl-micro-batch 8 --small-cards"
REHEARSAL = "--shape tiny --prompts 2 --tokens 16 --temperature 1 --trl-micro-batch 8 --small-cards"


def missing(wheels, *requirements):
    """Return the wheels that this Python lacks for the requirements. If they do not suffice, raise pip's complaint."""
    command = [*PIP, "--dry-run", "--report", "-", "--only-binary", ":all:", "--find-links", wheels, *requirements]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise LookupError("\n".join(line for line in done.stderr.splitlines() if not line.startswith("WARNING")))
    return [url2pathname(urlparse(item["download_info"]["url"]).path) for item in json.loads(done.stdout)["install"]]


def install(wheels, site):
    try:
        needed = missing(wheels, "stridewise", "pytest")
    except LookupError as error:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{error}\nerror: {sys.executable} lacks libraries that {wheels} does not supply. On a machine with a "
            f"network, run `make wheels GPU_PYTHON={version}` and copy its .wheels folder there. If the error above "
            "names a library that it does not fetch, add EXTRA_WHEELS=NAME, or choose another Python with PYTHON=PATH."
        )
    extras = []
    for extra in ("trl", "bitsandbytes"):
        try:
            needed = missing(wheels, f"stridewise[{','.join([*extras, extra])}]", "pytest")
            extras.append(extra)
        except LookupError as error:
            print(f"{extra} cannot be installed from {wheels}:\n{error}", flush=True)
    if needed:
        print(f"Taking from {wheels}: {', '.join(sorted(Path(wheel).name.split('-')[0] for wheel in needed))}")
        subprocess.run([*PIP, "--no-deps", "--no-compile", "--target", site, *needed], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu.json", help="the file for the figures")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and a tiny shape")
    parser.add_argument("--no-tests", action="store_true", help="only time the step")
    options, rest = parser.parse_known_args()
    out = options.out.resolve()
    with tempfile.TemporaryDirectory() as site:
        install(options.wheels, site)
        paths = filter(None, [str(ROOT / "src"), site, os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        environment |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {}

        def python(*arguments):
            return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode

        if not options.rehearse and python("-c", "import torch; raise SystemExit(not torch.cuda.is_available())"):
            sys.exit("error: torch finds no CUDA device. To try the path on a CPU, run `make gpu ARGS=--rehearse`.")
        marker, workload = ("cpu", REHEARSAL) if options.rehearse else ("cuda", WORKLOAD)
        report = {"tests": "not run", "test_files": {}, "workload": " ".join([workload, *rest])}
        if not options.no_tests:
            junit = Path(site, "tests.xml")
            failed = python("-m", "pytest", "-q", "-m", marker, "--junit-xml", junit, "-o", "junit_family=xunit1")
            report["tests"] = "failed" if failed else "passed"
            report["test_files"] = read_tests(junit) if junit.exists() else {}  # A crash leaves no file.
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(report))
        timing_failed = python("benchmarks/step.py", *workload.split(), *rest, "--json", out)
    report |= json.loads(out.read_text())
    out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{table(report)}\n\nThe figures are also in {out}.")
    sys.exit(bool(timing_failed) or report["tests"] == "failed")


if __name__ == "__main__":
    main()
