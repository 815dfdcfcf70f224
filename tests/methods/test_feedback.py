"""The three phases of stride-feedback, and tango, with a scripted policy and verifier around the real loop."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import tiny

from stridewise.commands.verify import score
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Actor
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Reason, Verdict
from stridewise.methods.feedback.client import VerifierClient
from stridewise.methods.feedback.critiques import Review, parse_critique, write_critique
from stridewise.methods.feedback.retrying import CritiqueRetrier
from stridewise.methods.feedback.settings import FeedbackPrompts
from stridewise.methods.feedback.steps import split_steps, split_text
from stridewise.methods.feedback.tango import step_advantages, step_weight
from stridewise.methods.feedback.warmup import Worked
from stridewise.methods.registry import MethodSettings
from stridewise.methods.spec import Resources
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling
from stridewise.trainer.trainer import Trainer

STOP, AB = 256, 257
GOLD = "31337"
SOLUTION = "<step>one ab</step>\n<step>two</step>\n<step>three</step>\nIt is 5"


class Bytes:
    """A byte is a token. `ab` has a token too, which `encode` never chooses."""

    until = None
    stop_ids, context = frozenset({STOP}), 4000
    token_bytes = (*(bytes([byte]) for byte in range(256)), b"", b"ab")

    def render(self, messages, images=()):
        return as_tokens(list(messages[-1].content.encode() + b"\0"))

    def decode(self, tokens):
        return b"".join(self.token_bytes[token] for token in tokens).decode(errors="replace")


class Scripted:
    """A Sampler and a Learner. `script` gets the prompt's text and the member's number."""

    def __init__(self, script):
        self.script, self.requests, self.updates = script, [], []

    def sample(self, requests):
        self.requests += requests
        return [[self._one(request, member) for member in range(request.count)] for request in requests]

    def _one(self, request, member):
        text = self.script(Bytes().decode(request.prompt), member).encode().replace(b"ab", b"\1")
        tokens = as_tokens([*(AB if byte == 1 else byte for byte in text), STOP])
        return Sample(tokens, np.zeros(len(tokens)), np.ones(len(tokens)), False)

    def update(self, groups, loss, step):
        self.updates.append(groups)
        return {}

    def publish(self):
        pass


class Question(Env):
    def prompt(self, problem):
        return Bytes().render(problem.messages)

    def has_turns(self, problem):
        return False

    def respond(self, attempts):
        return [
            Verdict.of(Reason.RIGHT if a.rollout.text.endswith(a.problem.answer) else Reason.WRONG) for a in attempts
        ]


class Calling(Question):
    """A turn that ends in a question mark gets a result."""

    def has_turns(self, problem):
        return True

    def respond(self, attempts):
        asking = [attempt.rollout.text.endswith("?") for attempt in attempts]
        results = (as_tokens(list(b" result %d. " % attempt.rollout.turns)) for attempt in attempts)
        return [
            Observation(r) if asks else v for asks, r, v in zip(asking, results, super().respond(attempts), strict=True)
        ]


def failing_at(step, steps=3):
    return write_critique([f"note {t}" for t in range(1, steps + 1)], [t != step for t in range(1, steps + 1)], False)


def mending(prompt, member):
    return f"It is {GOLD if member == 0 else 6}" if "earlier attempt" in prompt else SOLUTION


def cycle(policy=mending, verifier=lambda *_: failing_at(2), steps=3, context=4000, prompts=2, env=None, **settings):
    """By default: a generator step, a verifier step and a redirection step."""
    short = {"feedback.generator_steps": 1, "feedback.rounds": 1, "feedback.stuck_samples": 4}
    recipe = resolve(MethodSettings, {"method": "stride-feedback", "max_new_tokens": 500, **short}, settings)
    tokenizer, models = Bytes(), {"policy": Scripted(policy), "verifier": Scripted(verifier)}
    tokenizer.context = context
    problems = [
        Problem(str(n), (Message("user", f"Problem {n} {{steps}}?"),), GOLD, columns={"a": GOLD})
        for n in range(prompts)
    ]
    rollout_context = RolloutContext(
        env or Question(), tokenizer, Order(problems, prompts, 0), Sampling(4, 500, 1.0), 0
    )
    plan = recipe.plan(Resources(None, {}, 0, tokenizers={"verifier": Bytes()}))
    trainer = Trainer(plan, {name: Actor(m, None, m) for name, m in models.items()}, rollout_context)
    results = [trainer.step(step) for step in range(1, steps + 1)]
    return [(result.groups, result.metrics) for result in results], models


@pytest.mark.parametrize(
    ("settings", "phases"),
    [
        ({"method": "stride-feedback"}, "gggvgggvgggvrgggv"),
        ({"method": "stride-feedback", "feedback.warmup": 2, "feedback.rounds": 1}, "vvgggvrgggvr"),
        ({"method": "tango", "feedback.verifier_steps": 2}, "gggvvgggvvg"),
    ],
)
def test_the_schedule(settings, phases):
    plan = resolve(MethodSettings, settings).plan().phase
    assert "".join(plan(step).name[0] for step in range(1, len(phases) + 1)) == phases
    assert all((plan(step).model == "verifier") == (kind == "v") for step, kind in enumerate(phases, 1))


@pytest.mark.parametrize("method", ["stride-feedback", "tango"])
def test_the_gold_answer_never_reaches_the_verifier(method):
    _, models = cycle(method=method, steps=6)
    prompts = [Bytes().decode(request.prompt) for request in models["verifier"].requests]
    assert prompts
    assert all("Step 3: three\nIt is 5" in prompt and "{steps}?" in prompt and GOLD not in prompt for prompt in prompts)
    assert all("exactly 3 verdicts" in prompt for prompt in prompts)


def test_the_example_in_the_verifiers_prompt_earns_the_whole_reward():
    example = MethodSettings().feedback.verifier_prompt.split("Critique:")[1].partition("Now check")[0]
    assert parse_critique(example, 2).judged(right=True).reward == pytest.approx(1.8)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("first_error", [1, 2, 3])
def test_anchors_and_their_instructions(first_error, keep):
    steps, models = cycle(verifier=lambda *_: failing_at(first_error), prompts=1, **{"feedback.keep_steps": keep})
    groups, metrics = steps[2]
    assert [group.rollouts[0].extras["review"].anchor for group in groups] == list(range(1, first_error + 1))
    sampled = steps[0][0][0].rollouts[0].tokens.tolist()
    for anchor, group in enumerate(groups, 1):
        asked, _, kept = Bytes().decode(group.prompt).partition("\0")
        at_the_error = anchor == first_error
        assert kept == "".join(SOLUTION.splitlines(True)[: anchor - at_the_error]) * keep
        [request, *_] = (r for r in models["policy"].requests if np.array_equal(r.prompt, group.prompt))
        assert request.max_new_tokens == 500 - len(kept) + (AB in group.prompt)
        prefix = group.prompt[len(asked) + 1 :].tolist()
        assert prefix == sampled[: len(prefix)]
        assert (AB in prefix) == bool(kept)
        assert [f"note {t} [" in asked for t in (1, 2, 3)] == [t <= anchor for t in (1, 2, 3)]
        assert asked.endswith("continue to the answer." if at_the_error else f"from step {anchor} to the answer.")
        # Feedback and the prefix are the prompt, so only the continuation can get a gradient.
        assert [Bytes().decode(r.tokens[r.mask]) for r in group.rollouts] == [f"It is {GOLD}", *["It is 6"] * 4]
        assert [np.sign(r.advantage[0]) for r in group.rollouts] == [1, -1, -1, -1, -1]
    assert [len(model.updates) for model in models.values()] == [2, 1]
    assert (metrics["critique_helped"], metrics["correction_rate"], metrics["correction_control"]) == (1, 1, 0)


def test_a_turn_with_its_result_is_a_step_and_a_redirection_plays_on_from_it():
    def policy(prompt, _member):
        asked, _, so_far = prompt.partition("\0")
        return ["one\nab?", "two?", f"It is {GOLD if 'earlier attempt' in asked else 5}"][so_far.count("result")]

    steps, models = cycle(policy, prompts=1, env=Calling(), **{"feedback.keep_steps": True})
    shown = "Step 1: one\nab?\nResult: result 1.\nStep 2: two?\nResult: result 2.\nStep 3: It is 5\n"
    assert shown in Bytes().decode(models["verifier"].requests[0].prompt)
    groups, _ = steps[2]
    assert [Bytes().decode(group.prompt).partition("\0")[2] for group in groups] == ["one\nab? result 1. "] * 2
    for rollout in rollouts_of(groups):
        assert rollout.correct and rollout.text == f"two? result 2. It is {GOLD}"
        assert Bytes().decode(rollout.tokens[rollout.mask]) == f"two?It is {GOLD}"


def test_a_redirection_that_starts_empty_reads_the_earlier_turns_and_takes_new_ones():
    def policy(prompt, _member):
        asked, _, so_far = prompt.partition("\0")
        turns = ["again?", f"It is {GOLD}"] if "earlier attempt" in asked else ["one?", "two?", "It is 5"]
        return turns[so_far.count("result")]

    groups, metrics = cycle(policy, prompts=1, env=Calling())[0][2]
    asked = Bytes().decode(groups[-1].prompt)
    assert "Step 2: two?\nResult: result 2.\nnote 2 [incorrect]" in asked and asked.endswith("\0")
    assert {Bytes().decode(r.tokens[r.mask]) for r in rollouts_of(groups)} == {f"again?It is {GOLD}"}
    assert (metrics["correction_rate"], metrics["correction_control"]) == (1, 0)


def test_the_stuck_problems_are_found_once_and_the_control_gets_as_many_samples():
    """Problem 0 is solved by a late sample, 1 only after a critique, 2 once the policy has learnt, and 3 never."""
    asked = Counter()

    def policy(prompt, member):
        number, redirected = int(prompt.split(" {steps}")[0][-1]), "earlier attempt" in prompt
        asked[number, redirected] += 1
        learnt = asked[3, True] >= 20
        right = [member == 7, redirected, learnt and not redirected and member == 4, False][number]
        return f"It is {GOLD}" if right else SOLUTION

    steps, models = cycle(policy, prompts=4, steps=6, **{"feedback.stuck_samples": 20})
    assert [(m["stuck_problems"], m["correction_rate"], m["correction_control"]) for _, m in steps[2::3]] == [
        (3, 1 / 3, 1 / 3)
    ] * 2
    assert [r.count for r in models["policy"].requests].count(8) == 4 + 3
    assert [r.count for r in models["policy"].requests[-15:]] == [1] * 3 + [5] * 12
    assert [len(groups) for groups in models["policy"].updates] == [4, 8, 4, 8]


def test_a_second_retry_is_judged_with_the_steps_that_the_first_kept():
    policy, verifier = Scripted(lambda *_: "<step>new</step><step>end</step>"), Scripted(lambda *_: failing_at(2))
    client, problem = VerifierClient(FeedbackPrompts(), Bytes(), 500), Problem("", (Message("user", "?"),), GOLD)
    first = cycle(steps=1)[0][0][0][0].rollouts[0]
    retrier = CritiqueRetrier(client, verifier, policy, Question(), Bytes(), Sampling(1, 500, 1.0), retries=2)
    retrier.retry([Group(problem, Question().prompt(problem), (first,))], lambda *_: 0)
    assert "Step 1: one ab\nStep 2: new\nStep 3: end" in Bytes().decode(verifier.requests[1].prompt)
    assert "Step 2: new\nnote 2 [incorrect]" in Bytes().decode(policy.requests[1].prompt)


def test_the_ablations():
    steps, _ = cycle(
        verifier=lambda *_: failing_at(3),
        **{"feedback.anchors": 1, "feedback.analyses": False, "feedback.frozen": True},
    )
    assert [group.rollouts[0].extras["review"].anchor for group in steps[2][0]] == [3, 3]
    assert "note" not in Bytes().decode(steps[2][0][0].prompt)
    assert not any(r.weight.any() for r in rollouts_of(steps[1][0]))


@pytest.mark.parametrize("seed", range(5))
def test_a_random_or_garbled_verifier_stops_nothing_and_rewards_no_wrong_solution(seed):
    rng = Random(seed)

    def verifier(*_):
        if rng.random() < 0.5:
            return write_critique(["x"] * 3, [rng.random() < 0.5 for _ in range(3)], rng.random() < 0.5)
        bits = ["Step 1:", "Step 0:", "Step 99:", "Final:", "[correct]", "[incorrect]", "\n", "\x1b[", "é", "</think>"]
        return "".join(rng.choices(bits, k=rng.randrange(12)))

    steps, models = cycle(verifier=verifier, steps=9)
    trained = [r for groups in models["policy"].updates for r in rollouts_of(groups)]
    assert all(r.reward == r.correct and (r.correct or (r.advantage <= 0).all()) for r in trained)
    assert [metrics["phase"][0] for _, metrics in steps] == list("gvr" * 3)


def test_what_cannot_be_used_is_counted_and_skipped():
    steps, _ = cycle(verifier=lambda *_: failing_at(4, steps=4))
    assert (steps[1][1]["skipped_no_such_step"], steps[2][0]) == (10, [])
    steps, _ = cycle(policy=lambda *_: " \n")
    assert (steps[1][1]["skipped_no_steps"], steps[1][0], steps[2][0]) == (2, [], [])
    shortest = min(len(group.prompt) for group in cycle()[0][2][0])
    steps, _ = cycle(context=shortest + 1)
    assert (steps[2][1]["skipped_too_long"], len(steps[2][0])) == (2, 2)


def test_the_rarer_outcome_weighs_more():
    steps, _ = cycle(lambda prompt, _: f"It is {GOLD}" if "Problem 0" in prompt else SOLUTION, prompts=5, steps=2)
    groups, metrics = steps[1]
    weights = {group.rollouts[0].extras["review"].right: group.rollouts[0].weight[0] for group in groups}
    assert weights == pytest.approx({True: 5 / 3, False: 5 / 6})
    assert (metrics["verifier_accuracy_right"], metrics["verifier_accuracy_wrong"], metrics["unparsable"]) == (0, 1, 0)


@pytest.mark.parametrize(
    ("text", "verdicts", "reward"),
    [
        ("Step 1: fine [correct]\nStep 2: no [incorrect]\nFinal: [incorrect]", (True, False), 1.8),
        (
            "**Step 1:** ok \\boxed{CORRECT}\n**Step 2:** as in step 1: no [Wrong].\nFinal verdict: [wrong]",
            (True, False),
            1.8,
        ),
        ("<think>Step 7: [right]</think>Step 1: [correct] Step 2: [correct] Final: [correct]", (True, True), 0.8),
        ("Sure! Step 1: [correct] Step 2: [incorrect] Final: [incorrect]", (True, False), 1.48),
        ("Step 1: [correct] Final: [incorrect]", (), 1.16),
        ("Step 2: [correct] Step 1: [correct] Final: [incorrect] bye", (), 0.84),
        ("Step 1: [correct] Step 2: [incorrect]", (), 0),
        ("Final: [correct] Final: [incorrect]", (), 0),
        ("", (), 0),
    ],
)
def test_a_critiques_reward_on_a_wrong_solution_of_two_steps(text, verdicts, reward):
    found = parse_critique(text, 2)
    assert (found.verdicts, found.judged(right=False).reward) == (verdicts, pytest.approx(reward))


@pytest.mark.parametrize(
    ("text", "steps", "tail"),
    [
        ("<step>a\nb</step> <STEP>c</step>\nSo 3.", ("a\nb", "c"), "So 3."),
        ("<step>a<step>b</step><step></step><step>cut", ("b",), "cut"),
        ("Step 1: a 1.5\r\n\n---\n**Step 2:** b. c", ("a 1.5", "b. c"), ""),
        ("It is 1.5 now. So 3! 好。对", ("It is 1.5 now.", "So 3!", "好。", "对"), ""),
        (" \n...", (), ""),
    ],
)
def test_steps(text, steps, tail):
    assert (split_text(text).texts, split_text(text).tail) == (steps, tail)


def test_steps_end_at_token_boundaries():
    found = split_steps([b"a", b".\n\n", b"b\nc\n", b"\xc3", b"\xa9"])
    assert (found.texts, found.ends) == (("a.", "b c", "é"), (2, 3, 5))


def test_tangos_step_rewards_by_hand():
    def solved(ends, verdicts):
        return tiny.rollout([3] * 5, extras={"review": Review("", ("s",) * len(ends), ends, False, verdicts=verdicts)})

    found = step_advantages(tiny.group([solved((2, 4), (True, False)), solved((3,), (True,)), solved((1, 2), ())]))
    a, b, c = (np.array([0.5, -0.5, 1]) - 1 / 3) / (np.std([0.5, -0.5, 1], ddof=1) + 1e-4)
    assert np.array(found) == pytest.approx(np.array([[a + b, a + b, b, b, 0], [c, c, c, 0, 0], [0] * 5]))
    assert [step_weight(MethodSettings().feedback, s) for s in (1, 101, 201, 999)] == pytest.approx(
        [0.1, 0.01, 0.001, 0.001]
    )
    [(groups, _)], _ = cycle(method="tango", steps=1)
    assert groups[0].rollouts[0].advantage == pytest.approx(0.1 * step_advantages(groups[0])[0])


def test_warm_up_texts_from_a_worked_solution():
    worked = Worked.read("Half of 48 is <<48/2=24>>24.\nSo 48+24 = <<48+24=72>>72 in all.\n#### 72")
    assert (
        worked.in_blocks
        == "<step>Half of 48 is 24.</step>\n<step>So 48+24 = 72 in all.</step>\nThe answer is \\boxed{72}."
    )
    assert parse_critique(worked.critique, 2).judged(right=True).reward == pytest.approx(1.8)
    for seed in range(10):
        copy, critique = worked.corrupted(Random(seed))
        found = parse_critique(critique, 2)
        assert found.verdicts.index(False) == [a == b for a, b in zip(copy.steps, worked.steps, strict=True)].index(
            False
        )
        assert (found.final, found.stray, copy.conclusion == worked.conclusion) == (False, False, False)


def test_processbenchs_f1_by_hand():
    base = Review("", ("a", "b"), (), False, final=False)
    reviews = [replace(base, verdicts=v) for v in ((True, False), (False, False), (), (True, True), (True, True))]
    found = score("", [False] * 3 + [True] * 3, [2, 2, 1, None, None, None], [*reviews, None])
    assert (found.errors_placed, found.flawless_passed, found.f1) == pytest.approx((1 / 3, 2 / 3, 4 / 9))
    assert (found.accuracy_right, found.accuracy_wrong, found.skipped) == (0, 1, 1)
