"""The wall time from the command to a stated held-out accuracy, for Stridewise and for TRL's GRPOTrainer.

Both train with GRPO on the same model, problems and reward, with the same constant rate and the same batch. Each run is
a process of its own, and the two trainers take turns. Every few steps the model is saved, and `stridewise.evaluate`
scores it for either trainer. The run ends at the first score that reaches the target.

The time is that of the whole process: imports, loading, the steps and saving the result. Only the evaluations are left
out, with the saves that served an evaluation which fell short. TRL first tries its precisions and micro-batch sizes
for a few steps, and the fastest is timed.

    python benchmarks/time_to_result.py ground      after: stridewise ground runs/ground
    python benchmarks/time_to_result.py smollm2
    python benchmarks/time_to_result.py smollm2 --set model=Qwen/Qwen3-0.6B target=0.8 trl_micro_batches=8,16
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter
from trl_precision import config_for, precisions_to_try

TRIAL_STEPS = 3


@dataclass(frozen=True)
class Workload:
    model: str
    data: str
    eval_data: str
    eval_limit: int
    eval_temperature: float
    target: float
    steps_between_scores: int
    most_steps: int
    prompts: int
    group_size: int
    max_new_tokens: int
    temperature: float
    lr: float
    seeds: int
    trl_micro_batches: tuple[int, ...]
    trl_precision: str | None = None


WORKLOADS = {
    "ground": Workload(  # The settings of recipes/ground/grpo.toml.
        model="runs/ground/model",
        data="runs/ground/train.jsonl",
        eval_data="runs/ground/test.jsonl",
        eval_limit=400,
        eval_temperature=1.0,
        target=0.6,
        steps_between_scores=10,
        most_steps=200,
        prompts=8,
        group_size=8,
        max_new_tokens=112,
        temperature=1.0,
        lr=3e-4,
        seeds=10,
        trl_micro_batches=(8, 16, 32, 64),
    ),
    "smollm2": Workload(  # The settings of grpo in recipes/teachers.
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data="arithmetic",
        eval_data="arithmetic",
        eval_limit=100,
        eval_temperature=0.0,
        target=0.25,
        steps_between_scores=5,
        most_steps=40,
        prompts=4,
        group_size=4,
        max_new_tokens=96,
        temperature=0.8,
        lr=3e-5,
        seeds=1,
        trl_micro_batches=(4, 8),
    ),
}


def last_number_is_right(completions, gold, **_):
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [float(re.findall(r"\d+", text)[-1:] == [answer]) for text, answer in zip(texts, gold, strict=True)]


def write_problems(source, file, held_out):
    """Write the problems in TRL's layout, which both trainers read. The ground's model has no chat template."""
    if source == "arithmetic":
        from stridewise.tasks.synthetic.arithmetic import problems

        pairs = [([{"role": "user", "content": row.question}], row.answer) for row in problems(held_out=held_out)]
    else:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, Path(source).read_text().splitlines())]
    records = [{"prompt": prompt, "gold": answer} for prompt, answer in pairs]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


@dataclass
class Record:
    """What a run has reached, and the time that is not its own."""

    steps: int = 0
    accuracy: float | None = None
    reached: bool = False
    step_seconds: list[float] = field(default_factory=list)
    left_out_seconds: float = 0.0

    def score(self, model, saving_seconds, workload, folder):
        """Evaluate a saved model. Return whether the run is over."""
        start = time.perf_counter()
        import stridewise

        [result] = stridewise.evaluate(
            model=model,
            data=folder / "held_out.jsonl",
            reward=last_number_is_right,
            limit=workload.eval_limit,
            temperature=workload.eval_temperature,
            max_new_tokens=workload.max_new_tokens,
        )
        self.accuracy = result.reward
        self.reached = result.reward >= workload.target
        self.left_out_seconds += time.perf_counter() - start
        if not self.reached:
            self.left_out_seconds += saving_seconds
        return self.reached


def ours(workload, seed, folder, out):
    import stridewise

    record = Record()
    last_return = None

    def on_step(metrics):
        nonlocal last_return
        record.steps = metrics["step"]
        record.step_seconds.append(metrics["seconds"])
        if record.steps % workload.steps_between_scores == 0:
            saving_seconds = time.perf_counter() - last_return - metrics["seconds"]
            checkpoint = max((out / "checkpoints").iterdir())
            if record.score(checkpoint, saving_seconds, workload, folder):
                return True
        last_return = time.perf_counter()
        return False

    stridewise.train(
        model=workload.model,
        data=folder / "train.jsonl",
        out=out,
        method="grpo",
        reward=last_number_is_right,
        steps=workload.most_steps,
        prompts=workload.prompts,
        group_size=workload.group_size,
        max_new_tokens=workload.max_new_tokens,
        temperature=workload.temperature,
        lr=workload.lr,
        seed=seed,
        on_step=on_step,
        settings={"save_every": workload.steps_between_scores, "keep_checkpoints": 1},
    )
    return record


def theirs(workload, seed, folder, out):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    record = Record()

    class Scoring(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, _arguments, state, control, **__):
            ended = time.perf_counter()
            record.steps = state.global_step
            record.step_seconds.append(ended - self.began)
            if record.steps % workload.steps_between_scores == 0:
                trainer.save_model(out / "model")
                saving_seconds = time.perf_counter() - ended
                control.should_training_stop |= record.score(out / "model", saving_seconds, workload, folder)

    [micro_batch] = workload.trl_micro_batches
    config = GRPOConfig(
        output_dir=str(out),
        **config_for(workload.trl_precision),
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.group_size // micro_batch,
        num_generations=workload.group_size,
        max_completion_length=workload.max_new_tokens,
        temperature=workload.temperature,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        max_steps=workload.most_steps,
        seed=seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()])
    trainer = GRPOTrainer(workload.model, last_number_is_right, config, data, callbacks=[Scoring()])
    trainer.train()
    return record


TRAINERS = {"stridewise": ours, "trl": theirs}


def timed(trainer, workload, seed, folder):
    """Run a trainer in a new process. Return its record and its seconds."""
    with tempfile.TemporaryDirectory() as out:
        job = json.dumps([trainer, asdict(workload), seed, str(folder), out])
        start = time.perf_counter()
        done = subprocess.run([sys.executable, __file__, "--job", job], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{trainer} failed:\n{done.stderr[-3000:]}")
        record = Record(**json.loads(Path(out, "record.json").read_text()))
    return record, seconds - record.left_out_seconds


def run_job(trainer, workload, seed, folder, out):
    record = TRAINERS[trainer](Workload(**workload), seed, Path(folder), Path(out, "run"))
    Path(out, "record.json").write_text(json.dumps(asdict(record)))


def with_fastest_trl(workload, folder):
    precisions = [workload.trl_precision] if workload.trl_precision else precisions_to_try()
    candidates = [
        replace(workload, trl_precision=precision, trl_micro_batches=(size,))
        for precision, size in product(precisions, workload.trl_micro_batches)
    ]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda candidate: trial_seconds(candidate, folder))


def trial_seconds(workload, folder):
    record, _ = timed("trl", replace(workload, most_steps=TRIAL_STEPS), 0, folder)
    seconds = sum(record.step_seconds[1:])
    [size] = workload.trl_micro_batches
    setting = f"{workload.trl_precision} precision and a micro-batch of {size}"
    print(f"With {setting}, TRL's steps after the first take {seconds:.2f} s.", flush=True)
    return seconds


def compare(workload, folder):
    write_problems(workload.data, folder / "train.jsonl", held_out=False)
    write_problems(workload.eval_data, folder / "held_out.jsonl", held_out=True)
    workload = with_fastest_trl(workload, folder)
    times = {trainer: [] for trainer in TRAINERS}
    misses = 0
    for seed in range(workload.seeds):
        for trainer in TRAINERS:
            record, seconds = timed(trainer, workload, seed, folder)
            times[trainer].append(seconds)
            misses += not record.reached
            print(
                f"seed {seed} {trainer:10} {record.accuracy:.1%} after {record.steps:3} steps and {seconds:6.1f} s, "
                f"of which {sum(record.step_seconds):6.1f} s in steps",
                flush=True,
            )
    own, other = (median(times[trainer]) for trainer in TRAINERS)
    print(f"The median time is {own:.1f} s against TRL's {other:.1f} s, which is {other / own:.2f} times sooner.")
    if misses:
        print(f"{misses} runs did not reach the target, and count with the time of their {workload.most_steps} steps.")


def changed(workload, assignments):
    values = dict(assignment.split("=") for assignment in assignments)
    if "trl_micro_batches" in values:
        values["trl_micro_batches"] = values["trl_micro_batches"].split(",")
    return TypeAdapter(Workload).validate_python(asdict(workload) | values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="ground")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="other values of the workload")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        run_job(*options.job)
        return
    workload = changed(WORKLOADS[options.workload], options.set)
    with tempfile.TemporaryDirectory() as folder:
        compare(workload, Path(folder))


if __name__ == "__main__":
    main()
