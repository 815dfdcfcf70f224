import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_run


def train(
    recipe: o.Recipe = None,
    model: o.Model = None,
    data: o.Data = None,
    method: o.Method = None,
    out: o.Out = None,
    steps: o.Steps = None,
    prompts: o.Prompts = None,
    group_size: o.GroupSize = None,
    max_new_tokens: o.MaxNewTokens = None,
    temperature: o.Temperature = None,
    lr: o.Lr = None,
    seed: o.Seed = None,
    lora: o.Lora = None,
    eval_data: o.EvalData = None,
    system_prompt: o.SystemPrompt = None,
    save_every: o.SaveEvery = None,
    keep_uniform: o.KeepUniform = None,
    benchmark: o.Benchmark = None,
    question_column: o.QuestionColumn = None,
    answer_column: o.AnswerColumn = None,
    grader: o.Grader = None,
    strict: o.Strict = None,
    reward: o.Reward = None,
    patterns: o.Patterns = None,
    verifier: o.Verifier = None,
    sampler: o.Sampler = None,
    assignments: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Train a model by reinforcement learning. The same command again resumes."""
    print_run(stridewise.train(**o.keywords(locals())), as_json)
