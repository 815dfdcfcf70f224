"""Run folders and studies made without a model, and a way to read what a page holds."""

import json
import re
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stridewise.analysis.answers import Answered, Reply
from stridewise.config.configs import SftConfig, TrainConfig
from stridewise.config.places import built, record_of
from stridewise.config.resolve import flatten
from stridewise.methods.registry import COLUMNS
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.rollouts import schema
from stridewise.utils import files

PIECES = [bytes([byte]) for byte in range(256)]
RIGHT = "First add 2 and 3 .\nWait , check it : so the answer is 5"
WRONG = "First add 2 and 2 .\nI guess the answer is 4"


def ids(text):
    """A token for each word of a string, or for each byte of bytes. New words join the vocabulary."""
    if isinstance(text, bytes):
        return list(text)
    words = [word.encode() for word in re.findall(r" ?[^ \n]+|\n| ", text)]
    PIECES.extend(word for word in dict.fromkeys(words) if word not in PIECES)
    numbers = {piece: number for number, piece in enumerate(PIECES)}
    return [numbers[word] for word in words]


def row(text, right, **columns):
    tokens = ids(text)
    places = np.arange(len(tokens))
    return {
        "tokens": tokens,
        "text": text if isinstance(text, str) else text.decode(errors="replace"),
        "mask": [True] * len(tokens),
        "logprobs": -0.1 * places,
        "entropy": 0.25 * (places % 5),
        "cut_off": False,
        "extracted": "5" if right else "4",
        "reason": "right" if right else "wrong",
        "correct": right,
        "reward": float(right),
        "bonus": 0.0,
        "advantage": (1 if right else -1) * (0.5 + 0.125 * (places % 3)),
        **columns,
    }


def group(rows, question="What is 2 + 3?", **columns):
    return [{"question": question, "answer": "5", "prompt": ids(question), **columns, **r} for r in rows]


def plain_step():
    """A group in which all are wrong, and a mixed one."""
    return [
        group([row(WRONG, False), row("No idea", False, reason="no answer", extracted=None)], "How many pears?"),
        group([row(RIGHT, True), row(WRONG, False)]),
    ]


def metrics(step, **changes):
    return {
        "step": step,
        "reward": 0.5,
        "accuracy": 0.5,
        "response_tokens": 12.0,
        "entropy": 1.0,
        "cut_off": 0.0,
        "uniform_groups": 0.25,
        "time_outs": 0,
        "missing_rewards": 0,
        "logprob_gap": 1e-6,
        "loss": 0.1,
        "grad_norm": 1.0,
        "sampled_tokens": 100,
        "seconds": 1.0,
        "seconds_rollout": 0.75,
        "seconds_update": 0.25,
        **changes,
    }


def evaluation(right, problems=20):
    """Two responses to each problem. Both are right for the first `right` problems."""
    for number in range(problems):
        good = number < right
        reply = Reply("", 10 + number % 3 + good, False, "5", "right" if good else "wrong", good, float(good))
        yield Answered(f"held-out {number}", f"{number:016x}", "?", "5", float(good), (reply, reply)).stored()


def run(path, rollouts=(), lines=None, evaluations=None, job="train", **settings):
    """`rollouts` has each step's groups, and `evaluations` the number of right problems by step."""
    folder = RunFolder(path)
    lines = [metrics(step + 1) for step in range(len(rollouts))] if lines is None else lines
    given = {"model": "tiny", "data": "sums", "steps": len(lines) or 1, "eval_samples": 2} | settings
    recipe = built(
        TrainConfig if job == "train" else SftConfig,
        {"eval_data": "held-out" if evaluations else None, **dict(flatten(given))},
    )
    manifest = {"format": 1, "job": job, "settings": record_of(recipe), "versions": {"python": "3"}}
    files.write_json(path / folder.MANIFEST, manifest | {"created": "2026-01-01T00:00:00+00:00"})
    files.write_lines(folder.metrics, lines)
    for step, right in (evaluations or {}).items():
        files.write_lines(folder.evaluation(step), evaluation(right))
    for step, groups in enumerate(rollouts, 1):
        rows = [
            {"step": step, "group": f"{step}-{number}", "problem": f"sums, line {10 * step + number}", **r}
            for number, members in enumerate(groups)
            for r in members
        ]
        folder.rollouts(step).parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows, schema(COLUMNS)), folder.rollouts(step))
    for model in ("policy", "verifier") if rollouts else ():
        folder.write_vocabulary(model, PIECES)
    return folder


def study(path, arms, seeds=3):
    """`arms` has the number of problems that each gets right in the end, give or take one for the seed."""
    files.write_json(path / StudyFolder.MANIFEST, {"format": 1, "arms": list(arms), "seeds": list(range(seeds))})
    for arm, right in arms.items():
        for seed in range(seeds):
            lines = [metrics(step, reward=0.1 * step + 0.01 * seed) for step in range(1, 5)]
            run(path / arm / f"seed-{seed}", (), lines, {0: 2, 2: 3, 4: right + seed % 2}, seed=seed)
    return path


def png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header, pixels = struct.pack(">IIBBBBB", 32, 32, 8, 0, 0, 0, 0), (b"\0" + bytes(range(0, 256, 8))) * 32
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")


def pattern(text, score):
    counts = {"groups": 3, "salient_score": score / 2, "salient_groups": 2}
    return {"text": text, "tokens": ids(text), "score": score, **counts}


def review(**changes):
    return {
        "case": "2:0",
        "steps": ["Take 2.", "Add 2.", "So 4."],
        "right": False,
        "critique": "The second step adds the wrong number.",
        "analyses": ["Fine.", "It should add 3.", "It follows."],
        "verdicts": [True, False, True],
        "final": False,
        **changes,
    }


def everything(path):
    """One run with the records of every method: segments, a guide, turns, images, critiques and redirections."""
    length = len(ids(RIGHT))
    guided = {
        "pattern": "verification",
        "guide_logratio": [-1.0 * (place == 7) for place in range(length)],
        "weight": [0.5] * length,
        "phrases": [{"pattern": "verification", "start": 9, "stop": 11}],
    }
    segmented = [
        row(RIGHT, True, cuts=[0, 7], potentials=[0.25, 0.75]),
        row(WRONG, False, cuts=[0, 4, 7], potentials=[0.25, 0.5, 0.125]),
    ]
    episode = row("go left You see a door open it", True, mask=[True] * 2 + [False] * 4 + [True] * 2)
    pictured = {"images": ["a.png", "gone.png"], "prompt": ids("<image>") * 64 + ids(" What is shown?")}
    critiques = [
        row("Step 2 is wrong", True, review=review()),
        row("Hmm", False, review=review(analyses=[], verdicts=[], final=None)),
    ]
    steps = [
        [
            *plain_step(),
            group(segmented, "Segmented?"),
            group([row(RIGHT, True, **guided), row(WRONG, False)], "Guided?"),
        ],
        [group(critiques, "Critiqued?", model="verifier")],
        [
            group([row(WRONG, False), row(WRONG, False)], "Critiqued?", review=review(anchor=1)),
            group([row("Add 3 : 5", True), row(WRONG, False)], "Critiqued?", review=review(anchor=2)),
        ],
        [],
        [
            group([episode], "Open the door"),
            group([row("A ramp", False, reason="scored", correct=None, reward=0.3)], "Shown?", **pictured),
            group([row(WRONG, False, review=review(case="5:2")), row("", False, reward=None, correct=None)], "Tango?"),
        ],
        plain_step(),
    ]
    phases = {2: {"phase": "verifier", "reward": 1.8, "unparsable": 0.5}, 3: {"phase": "redirection"}}
    lines = [metrics(step, **{"cut_off": 0.5, "pattern_rate": 0.5} | phases.get(step, {})) for step in range(1, 7)]
    folder = run(path, steps, lines, {0: 2, 3: 8, 6: 15})
    files.write_lines(folder.patterns, [pattern(" , check it", 6.0), pattern("I guess the", -4.0)])
    folder.images.mkdir()
    (folder.images / "a.png").write_bytes(png())
    return folder


def content(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(encoding="utf-8"), re.S)[1])
