"""The CPU time that `stridewise report --watch` takes beside a real run, with its page open.

python benchmarks/watch.py --model MODEL

A thread stands in for the browser: it asks for the status every second, and fetches each new edition. The clocks start
once the watcher has served its first page.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import psutil

import stridewise

SIZES = {"prompts": 8, "group_size": 8, "max_new_tokens": 32}


def keep_open(address, editions, stop):
    fetch = build_opener(ProxyHandler({})).open
    while not stop.wait(1):
        version = json.load(fetch(f"{address}status"))["version"]
        if version not in editions:
            fetch(address).read()
            editions.append(version)


def start_watching(folder, editions, stack):
    command = [sys.executable, "-m", "stridewise", "report", folder, "--watch"]
    watcher = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(watcher.kill)
    address = re.search(r"http://\S+", watcher.stderr.readline())[0]
    stop = threading.Event()
    reader = threading.Thread(target=keep_open, args=(address, editions, stop))
    reader.start()
    stack.callback(reader.join)
    stack.callback(stop.set)
    return psutil.Process(watcher.pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    editions, watchers, clocks = [], [], []

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def on_step(line):
            if not watchers:
                watchers.append(start_watching(folder, editions, stack))
            clocks.append((time.perf_counter(), time.process_time(), sum(watchers[0].cpu_times()[:2])))

        options = {"model": arguments.model, "data": "arithmetic", "steps": arguments.steps, **SIZES}
        stridewise.train(out=folder, on_step=on_step, **options)

    wall, training, watching = (last - first for first, last in zip(clocks[0], clocks[-1], strict=True))
    print(f"The steps took {wall:.0f} s and {training:.0f} CPU s, with {len(editions)} editions of the page.")
    print(f"The watcher took {watching:.2f} CPU s: {watching / wall:.1%} of the steps' time.")


if __name__ == "__main__":
    main()
