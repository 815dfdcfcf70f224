from typing import Annotated

from typer import Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_evaluations, print_json


def evaluate(
    model: o.Model = None,
    data: Annotated[list[str] | None, Option(help="A set of problems, or BENCHMARK=FILE; repeatable.")] = None,
    samples: Annotated[int | None, Option(help="Responses to each problem.")] = None,
    limit: Annotated[int | None, Option(help="Take only the first problems of each set.")] = None,
    out: Annotated[str | None, Option(help="Keep the responses in this folder; the same command resumes.")] = None,
    max_new_tokens: o.MaxNewTokens = None,
    temperature: Annotated[float | None, Option(help="Of sampling; 1 by default, and 0 is greedy.")] = None,
    seed: o.Seed = None,
    system_prompt: o.SystemPrompt = None,
    benchmark: o.Benchmark = None,
    question_column: o.QuestionColumn = None,
    answer_column: o.AnswerColumn = None,
    grader: o.Grader = None,
    strict: o.Strict = None,
    reward: o.Reward = None,
    patterns: o.Patterns = None,
    verifier: Annotated[str | None, Option(help="Also let this verifier critique, and the policy retry.")] = None,
    retries: Annotated[int | None, Option(help="How often the verifier may send a response back.")] = None,
    assignments: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Measure accuracy, pass@k and length, with intervals."""
    results = stridewise.evaluate(**o.keywords(locals()))
    if as_json:
        for result in results:
            print_json(result)
    else:
        print_evaluations([(result.data, result) for result in results], "data")
