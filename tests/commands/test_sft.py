import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch

import stridewise


def write(file, *records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def metrics(run):
    return [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]


def test_the_loss_is_cross_entropy_outside_the_marked_spans(tiny_model, tmp_path):
    chat = [{"role": "user", "content": "say 0"}, {"role": "assistant", "content": "0"}]
    data = write(
        tmp_path / "d.jsonl", {"prompt": "say 1 ?", "response": "so now and 1", "no_loss": [[4, 8]]}, {"messages": chat}
    )
    run = stridewise.sft(model=tiny_model, data=data, out=tmp_path / "run", steps=1, prompts=2, temperature=0.5)
    plain, losses = tiny.plain_model(tiny_model), []
    for prompt, response, trained in (([1, 7, 4, 11], [9, 8, 10, 4, 2], [0, 3, 4]), ([1, 7, 3], [3, 2], [0, 1])):
        logprobs = tiny.plain_logprobs(plain, np.array(prompt), np.array(response))
        losses += [-logprobs[t, response[t]] for t in trained]
    (expected := torch.stack(losses).mean()).backward()
    [line] = metrics(run)
    assert (line["loss"], line["trained_tokens"]) == (pytest.approx(expected.item(), abs=1e-5), 5)
    assert line["grad_norm"] == pytest.approx(
        torch.cat([w.grad.flatten() for w in plain.parameters()]).norm().item(), rel=1e-4
    )


def test_it_teaches_the_task_and_resumes_exactly(tiny_model, tiny_data, tmp_path):
    options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "lr": 1e-2, "max_new_tokens": 8}
    whole = stridewise.sft(**options, out=tmp_path / "whole", steps=60)
    assert whole.before.accuracy < 0.5 < 0.9 <= whole.after.accuracy
    stridewise.sft(**options, out=tmp_path / "parts", steps=7)
    parts = stridewise.sft(**options, out=tmp_path / "parts", steps=60)
    assert (parts.model / "model.safetensors").read_bytes() == (whole.model / "model.safetensors").read_bytes()
    with pytest.raises(stridewise.InputError, match="the command was 'sft'"):
        stridewise.train(**options, out=tmp_path / "parts", steps=61)


def test_a_run_gives_its_right_rollouts(tiny_model, tiny_data, tmp_path):
    run = stridewise.train(model=tiny_model, data=tiny_data, out=tmp_path / "rl", steps=2, max_new_tokens=12)
    right = [row for row in pq.read_table(run.folder / "rollouts").to_pylist() if row["correct"]]
    again = stridewise.sft(model=tiny_model, data=run.folder, out=tmp_path / "sft", steps=1, prompts=len(right))
    assert metrics(again)[0]["trained_tokens"] == sum(len(row["tokens"]) for row in right) > 0


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"prompt": "say 1"}, "line 2: it has no response"),
        ({"response": "1"}, "line 2: it has no prompt"),
        ({"prompt": "say 1", "response": "1", "no_loss": [[0, 9]]}, "line 2: no_loss must"),
        ({"prompt": "say 1", "response": "so " * 3000}, "line 2: it has 3,004 tokens"),
    ],
)
def test_a_bad_record_is_named(cli, tiny_model, tmp_path, record, said):
    data = write(tmp_path / "d.jsonl", {"prompt": "say 1", "response": "1"}, record)
    command = "sft", "--model", tiny_model, "--data", data, "--out", tmp_path / "run", "--steps", 1
    code, _, err = cli(*command)
    assert code == 2
    assert said in err
    assert cli(*command, "--set", "skip_bad_rows=true")[0] == 0
