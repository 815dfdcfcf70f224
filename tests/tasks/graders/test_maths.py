"""The cases here are model-labelled. The properties are checked against Fraction and Math-Verify."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.settings import GradingSettings


def pairs(table):
    return [tuple(side.strip() for side in line.split(" ~ ")) for line in table.strip().splitlines()]


EQUAL = pairs(r"""
1000 ~ 1{,}000
1000 ~ 1\,000
1000 ~ 10^3
1000 ~ 1e3
1000000 ~ 1,000,000 \text{ people}
-0.5 ~ -\tfrac12
-0.5 ~ \frac{1}{-2}
-5 ~ -\$5
3.5 ~ 3 1/2
3.5 ~ 3½
\frac13 ~ 0.\overline{3}
\frac{1}{6} ~ 0.1\overline{6}
2500000 ~ \$2.5 \text{ million}
12 ~ \text{twelve}
12 ~ \text{12 apples}
12 ~ 12 m
12 ~ 12\,\mathrm{m/s^2}
12 ~ 12 \text{ square units}
12 ~ 12^{\text{th}}
12 ~ 5 + 7 = 12
12 ~ \text{Area} = 12
12 ~ \angle ABC = 12^\circ
12 ~ \{12\}
12 ~ \boxed{12}
12 ~ \color{red}{12}
5\text{ cm} ~ 5 \text{ centimeters}
15\mbox{ cm}^2 ~ 15 \text{ square centimetres}
28\% ~ 28
28\% ~ 0.28
28 ~ 28\%
33\frac13\% ~ \frac{100}{3}\%
\frac{\pi}{2} ~ pi/2
\frac{\pi}{2} ~ 0.5\pi
\frac{\pi}{2} ~ \frac\pi2
3\sqrt{13} ~ 3*sqrt(13)
3\sqrt{13} ~ 3√13
3\sqrt{13} ~ \sqrt{117} \text{ units}
3\sqrt{13} ~ 3\sqrt{13} \approx 10.82
2 ~ \sqrt[3]{8}
-2 ~ \sqrt[3]{-8}
1+\sqrt2 ~ \sqrt{3+2\sqrt2}
\frac12 ~ \sin 30^\circ
3 ~ \log_2 8
3 ~ \log_{2}(8)
10 ~ \binom{5}{2}
120 ~ 5!
\ln 4 ~ 2\ln(2)
e^2 ~ \mathrm{e}^{2}
e^{2x} ~ \exp(2x)
6-5i ~ -5i+6
2i ~ (1+i)^2
\cot x ~ \frac{\cos x}{\sin x}
\sin^2 x ~ 1-\cos^2(x)
n(n-1) ~ n^2-n
\frac{n(n+1)}{2} ~ \binom{n+1}{2}
2^{n+1} ~ 2^(n+1)
x^2+1 ~ x**2 + 1
x^2+1 ~ x² + 1
\lceil n/2\rceil ~ \lfloor (n+1)/2 \rfloor
x_1+x_2 ~ x_{2}+x_{1}
y=2x+3 ~ 2x-y+3=0
y=2x+3 ~ 3+2x
f(x)=2x ~ f(x) = x+x
5x-7y+4=0 ~ -10x+14y=8
x=5 ~ 5
x\in[-2,7] ~ [-2, 7]
(2,\infty) ~ x>2
(3,4] ~ 3 < x \leq 4
(-\infty,1)\cup(3,\infty) ~ x<1 \text{ or } x>3
(-\infty,2)\cup(2,\infty) ~ x \neq 2
(-\infty,0)\cup\{1\} ~ \{1\}\cup(-\infty,0)
(-\infty,\infty) ~ \mathbb{R}
(0,9)\cup(9,36) ~ (0, 36) \setminus \{9\}
(-\infty,-1)\cup(-1,1)\cup(1,\infty) ~ \mathbb{R} - \{1, -1\}
12 ~ \text{The answer is } 12
12 ~ \text{Answer: 12}
\gamma^2-1 ~ (\gamma+1)(\gamma-1)
E_1+2E_{2} ~ 2E_2+E_1
e_1+\Gamma ~ \Gamma+e_1
k\geqslant 2 ~ 2\le k
\infty ~ +\infty
1,-2 ~ -2 \text{ and } 1
1,-2 ~ x=1 \text{ or } x=-2
1,-2 ~ x_1=-2, x_2=1
100,200 ~ 200, 100
$69$,$84$ ~ 84, 69
(1,2),(3,4) ~ \{(3,4), (1,2)\}
(1,2) ~ x=1, y=2
(1,2) ~ (x,y)=(1,2)
\{1\pm\sqrt5,-2\} ~ -2, 1+\sqrt5, 1-\sqrt5
\begin{pmatrix}1/5\\-2\end{pmatrix} ~ \begin{bmatrix}0.2\\-2\end{bmatrix}
\begin{pmatrix}1\\2\\3\end{pmatrix} ~ (1,2,3)
\begin{pmatrix}1&2\\3&4\end{pmatrix} ~ [[1,2],[3,4]]
52_8 ~ 52_{8}
52_8 ~ 52
\text{Evelyn} ~ evelyn
\text{(C)} ~ C
\text{even} ~ \textbf{Even}
\emptyset ~ \varnothing
3:4 ~ 3 : 4
4:30 \text{ p.m.} ~ 4:30 \text{ PM}
np.arcsin(10/13) ~ \arcsin\frac{10}{13}
""")

DIFFERENT = pairs(r"""
\frac13 ~ 0.333333333333333333333333
\sqrt2 ~ 1.4142135623730950488016887242096980785696718753769480731766797379907324784621
\pi ~ \pi+10^{-200}
0 ~ e^{-500}
1 ~ 1+10^{-30}
23 ~ 2 3
6 ~ 2 3
5 ~ 5x
5 ~ 5i
5 ~ 5\pi
5 ~ 5 pi
5 ~ 5^2
5 ~ 5!
5 ~ 5 \text{ or more}
5 ~ \text{not } 5
5 ~ x>5
5 ~ x \ne 5
5 ~ \pm 5
5 ~ 5 \text{ to } 7
5 ~ 5 \text{ (or 6)}
5 ~ 5 \text{ cm or } 6 \text{ cm}
5 ~ 6 \approx 5
5 ~ 4 = 5
5 ~ 2x+1=5
5 ~ (5,5)
5 ~ 5 \text{ thousand}
5 ~ 5 \text{ squared}
5 ~ \frac{5}{0}
6m ~ 6
0.5 ~ 0.5\%
5\text{ cm} ~ 5\text{ cm}^2
5\text{ m} ~ 5\text{ m/s}
2\sqrt3\text{ cm} ~ 2\sqrt3\text{ km}
1234 ~ 1, 234
x ~ |x|
2E ~ 2e
\Gamma+1 ~ 1
3R^2 ~ 3r^2
x_1 ~ x_2
\lfloor n/2\rfloor ~ \lceil n/2\rceil
(-1)^n ~ 1
x=1 ~ y=1
x=1,y=2 ~ x=2,y=1
x=1,y=2 ~ 2,1
(1,2) ~ y=1, x=2
(1,2) ~ 2,1
(1,2) ~ \{1,2\}
x>2 ~ x\ge2
x>2 ~ x<2
x>2 ~ y>2
x+y>2 ~ -x-y>-2
1,2 ~ 1,2,3
1,2 ~ 1,1
y=2x ~ 0=0
\text{east} ~ seat
52_8 ~ 52_9
4:30 ~ 2:15
\infty ~ -\infty
2^{2^{100}} ~ 2^{2^{101}}
""")


@pytest.mark.parametrize(("gold", "answer"), EQUAL)
def test_equal_answers(verdict, gold, answer):
    assert verdict(gold, f"So $\\boxed{{{answer}}}$.").reason is Reason.RIGHT


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_different_answers(verdict, gold, answer):
    assert verdict(gold, f"So $\\boxed{{{answer}}}$.").reason is Reason.WRONG


@pytest.mark.parametrize(
    ("gold", "text"),
    [
        ("42", "#### 42" + " and that settles the matter for good" * 60),
        ("42", "#### 42\n" + "More prose follows here. " * 90),
        ("42", "#### Step 1: add\n6 * 7 = 42\n#### Step 2: say it\nWe get 42."),
        ("42", "#### 1. Multiply the sides\nThe area is 42."),
        ("42", "#### Final Answer\n42"),
        ("42", "##### 7\nWe get 6 * 7 = 42"),
        ("42", "The answer is 42, because 6 times 7 is not 41."),
        ("42", "The answer is 42 apples in 3 bags."),
        ("42", "The answer is 42 (6 times 7)."),
        ("42", "The answer is 42 (6 * 7)."),
        ("42", "The answer is 42!"),
        ("42", "The answer is: $42$. I checked it 3 times."),
        ("42", "So.\n**Answer:** After 3 days Tom has **42** apples in 2 bags."),
        ("42", "So.\nAnswer: After 3 days, Tom has 42 apples."),
        ("42", "Final Answer: The final answer is $42$. I hope it is correct."),
        ("42", "The final answer is:\n\\[\n42\n\\]\nThat took 3 steps."),
        ("42", "Answer: Let us think step by step.\n6 rows of 7.\nSo 42."),
        ("42", "Answer: There are 6 rows.\nEach has 7, so there are 42."),
        ("42", "The answer is approximately 42."),
        ("42", "The answer is x = 42"),
        ("42", "The answer is $42."),
        ("42", "<answer>\nThe answer is 42.\n</answer>"),
        ("42", "<answer>There are 42 apples.</answer>"),
        ("42", "<answer>**42**</answer>"),
        ("42", "$\\boxed 42$"),
        ("42", "\\fbox{42}"),
        ("42", "The answer is 6 rows * 7 seats = 42 seats."),
        ("42", "Answer:\n- 42"),
        ("42", "#### 42 ####"),
        ("42", "#### 42. That is the total."),
        ("42", "\\boxed{\\textbf{(C) } 42}"),
        ("42", "\\boxed{42} <think>or \\boxed{41}?</think> Done."),
        ("42", "\\boxed{42}. I put it in \\boxed as asked."),
        ("42", "It covers 42 cm^2."),
        ("42", "It covers $42 \\text{ cm}^2$."),
        ("42", "The answer isn't obvious, but we get 42"),
        ("-42", "It fell to -42."),
        ("-42", "She lost -$42"),
        ("0.5", "The answer is 1/2 or 0.5."),
        ("0.75", "So she ate 3/4 of it."),
        ("1250.5", "It costs $1,250.50."),
        ("3000000", "The answer is 3 million people."),
        ("2\\sqrt3", "Thus $h = 2\\sqrt{3}$."),
        ("2\\sqrt3", "The answer is $2\\sqrt{3}$ metres."),
        ("\\frac{\\pi}{2}", "The answer is pi/2."),
        ("2, 3", "The answer is 2 and 3."),
        ("(1,2)", "The answer is (1, 2)."),
        ("\\text{even}", "The answer is even."),
    ],
)
def test_answers_in_prose_are_found(verdict, gold, text):
    assert verdict(gold, text).reason is Reason.RIGHT


@pytest.mark.parametrize(
    "text",
    [
        "The answer is 3 apples or 4 apples.",
        "The answer is either 4 or 3.",
        "The answer is 3 (or 4).",
        "The answer is 3, or maybe 4.",
        "The answer is 3. Or 4.",
        "The answer is 3 and 4.",
        "The answer is 3, 4, 5.",
        "The answer is between 2 and 3.",
        "The answer is not 3.",
        "The answer is at least 3.",
        "The answer is negative 3.",
        "The answer is 3 million.",
        "#### 3 4 5",
        "The answer is 3 hours 30 minutes.",
        "The answer is 3 eggs * 2 dollars = 6 dollars.",
        "It is 2 or 3.",
        "It could be 1, 2, or 3",
        "So we get $2\\sqrt{3}$",
        "So we get 2^3",
        "So we get 2/3",
        "So we get √3",
        "#### Step 3",
        "#### 3. Add them up\nI cannot.",
        "\\boxed{3} or rather \\boxed{4",
        "\\boxed{4} or \\boxed{3}",
        "<answer>3",
        "3</think>",
    ],
)
def test_hedges_and_fragments_are_not_paid(verdict, text):
    assert verdict("3", text).reward == 0


def test_a_template_that_opens_the_reasoning(verdict):
    assert verdict("4", "so \\boxed{4}, but", thinking=True).reason is Reason.NO_ANSWER
    assert verdict("4", "ok</think>\\boxed{4}", thinking=True).reward == 1


@pytest.mark.parametrize("text", ["so 4", "#### 4", "The answer is 4", "\\boxed{4", "<answer>4", "<think>\\boxed{4}"])
def test_a_cut_off_response_without_a_complete_answer(verdict, text):
    found = verdict("4", text, cut_off=True)
    assert (found.reason, found.reward, found.extracted) == (Reason.CUT_OFF, 0, None)


@pytest.mark.parametrize("text", ["#### 4\nNext", "The answer is 4.\n", "\\boxed{4} and", "<answer>4</answer> 5"])
def test_a_cut_off_response_with_a_complete_answer(verdict, text):
    assert verdict("4", text, cut_off=True).reason is Reason.RIGHT


def test_strict_takes_marked_answers_only(verdict):
    with RewardManager(GradingSettings(strict=True)) as strict:
        assert verdict("4", "It is 4.", by=strict).reason is Reason.NO_ANSWER
        assert verdict("4", "The answer is 4.", by=strict).reason is Reason.RIGHT


def test_stated_tolerances(verdict):
    assert verdict("4.2", "\\boxed{4.3\\%}", tolerance=0.1, unit="%").correct
    assert not verdict("4.2", "\\boxed{4.31}", tolerance=0.1).correct
    assert verdict("\\pi", "\\boxed{3.14}", relative_tolerance=0.001).correct
    assert not verdict("\\pi", "\\boxed{3.1}", relative_tolerance=0.001).correct


def test_faulty_golds_are_named_and_give_no_reward(reward_manager, verdict):
    golds = ["", "\\frac{1}{", "???", "nan", "1/0", "2 +", "She adds the two numbers and then " * 9]
    assert all(reward_manager.gold_faults([Problem("p", (), gold) for gold in golds]))
    assert not any(reward_manager.gold_faults([Problem("p", (), gold) for gold, _ in EQUAL]))
    assert verdict("\\frac{1}{", "\\boxed{1}").reward is None


def test_votes_are_counted_by_value(reward_manager):
    problem = Problem("p", (), "7", grading={"tolerance": 5})
    assert reward_manager.same_answer(problem, "1/2", "0.5")
    assert reward_manager.same_answer(problem, "\\sqrt{8}", "2\\sqrt2")
    assert not reward_manager.same_answer(problem, "1", "2")


def spellings(value):
    top, bottom = value.numerator, value.denominator
    sign = "-" * (top < 0)
    ways = [f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"{sign}\\dfrac{{{abs(top) * 3}}}{{{bottom * 3}}}"]
    if 1000 % bottom == 0:
        whole, thousandths = divmod(int(abs(value) * 1000), 1000)
        ways += [f"{sign}{whole:,}.{thousandths:03}", f"{int(value * 1000)} \\times 10^{{-3}}"]
    return ways


fractions = st.builds(Fraction, st.integers(-(10**20), 10**20), st.sampled_from([1, 2, 3, 7, 8, 40, 1000]))
frames = st.sampled_from(["\\boxed{%s}", "<answer>%s</answer>", "#### %s", "The answer is $%s$.", "So $x = %s$."])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(fractions, st.sampled_from([0, 0, 1, Fraction(1, 1000), Fraction(-1, 10**30)]), frames, st.data())
def test_numbers_are_equal_exactly_when_their_fractions_are(verdict, value, change, frame, data):
    gold, answer = (data.draw(st.sampled_from(spellings(number))) for number in (value, value + change))
    assert verdict(gold, frame % answer).correct == (change == 0)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1))
def test_algebra_agrees_with_math_verify(verdict, a, b, slip):
    from math_verify import parse, verify

    gold, answer = f"(x+{a})(x+{b})\\sqrt{{{4 * a}}}", f"2\\sqrt{{{a}}}(x^2+{a + b}x+{a * b + slip})"
    expected = verify(
        parse(f"${gold}$", parsing_timeout=None), parse(f"${answer}$", parsing_timeout=None), timeout_seconds=None
    )
    assert verdict(gold, f"\\boxed{{{answer}}}").correct == expected == (slip == 0)


PIECES = ["\\boxed{", "{", "}", "<answer>", "</answer>", "#### ", "answer is ", "</think>", "<think>", "\n", " ", "$"]
PIECES += [*"1,.-/^()=*%`_a\\", "\\frac", "\\text{", " or ", "```", "\ud800", "\0", "²", "٣", "e999", "f("]


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.booleans())
def test_any_text_gets_a_reward(verdict, text, cut_off):
    for gold, grader in ("73", "math"), ("B", "choice"), ("yes", "text"), ("7, b", "table"):
        assert verdict(gold, text, grader, cut_off).reward == 0
