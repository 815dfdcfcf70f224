"""Kinds of reply that are easy to misjudge, in several wordings and with near misses. The cases are model-labelled."""

import json

import pytest

from stridewise.core.problems import Problem
from stridewise.tasks.data.problems import ReadingSettings
from stridewise.tasks.data.responses import read_responses
from stridewise.tasks.graders.code.grader import find_program
from stridewise.tasks.graders.markers import AnswerText


def cases(table):
    """Read lines of "reply ~ a gold that it earns ~ golds that it must not earn". A dash stands for no gold."""
    return [[part.strip().replace("⏎", "\n") for part in line.split(" ~ ")] for line in table.strip().splitlines()]


FRAGMENTS = r"""
Adding up, the count comes to $5n + 1$. ~ 5n+1 ~ 1 ~ 5
The count comes to 5n + 1. ~ 1+5n ~ 1 ~ 5
So there are n - 2 triangles. ~ n-2 ~ 2 ~ -2
So there are n-2 triangles. ~ n-2 ~ 2 ~ -2
The sum is 3k. ~ 3k ~ 3
The sum is \(7x\). ~ 7x ~ 7
It simplifies to x/4. ~ \frac{x}{4} ~ 4
We are left with $\log 2$. ~ \log 2 ~ 2
We are left with ln(2). ~ \ln 2 ~ 2
The area is $9\pi$. ~ 9\pi ~ 9
The area is 9 pi. ~ 9\pi ~ 9
There are $6!$ orders. ~ 720 ~ 6
There are $\binom{n}{2}$ pairs. ~ \binom{n}{2} ~ 2
So the total is 9 + 8 ~ - ~ 17 ~ 8
So the total is 9 times 8. ~ - ~ 8
It is the square root of 7. ~ - ~ 7
The side is 5 squared. ~ - ~ 5
We need $x > 3$. ~ (3,\infty) ~ 3
We need x <= 3. ~ x\le3 ~ 3
Hence $n \neq 4$. ~ - ~ 4
We must solve $2x + 1 = 5$. ~ - ~ 5
It is certainly not 5. ~ - ~ 5
The total cannot be 5. ~ - ~ 5
The total isn't equal to $5$. ~ - ~ 5
So 5 is not the solution. ~ - ~ 5
But x = 5 is impossible. ~ - ~ 5
It must be greater than 5. ~ - ~ 5
It is somewhere between 3 and 5. ~ - ~ 5 ~ 3
She has 7 apples, not 5. ~ 7 ~ 5
We get 7 rather than 5. ~ 7 ~ 5
The candidates are 2, 3, 5. ~ 2,3,5 ~ 5
The roots are 3 and -8. ~ 3,-8 ~ -8 ~ 3
The roots are $x = 3$ and $x = -8$. ~ 3,-8 ~ -8
The two lines cross at $(2, 9)$. ~ (2,9) ~ 9 ~ (9,2)
They cross at (2, 9), as the graph shows. ~ (2,9) ~ 9
They cross at (-1,4). ~ (-1,4) ~ 4
The range is \([0, 4)\). ~ [0,4) ~ 4 ~ [0,4]
The set is $\{1, 2, 4\}$. ~ \{4,2,1\} ~ 4
The line is $y = 2x + 3$. ~ y=2x+3 ~ 3 ~ y=2x+4
The line is y = 2x + 3. ~ 2x-y+3=0 ~ 3
The circle is $x^2 + y^2 = 25$. ~ x^2+y^2=25 ~ x^2+y^2=24
So the plane is⏎\[⏎x + 2y - z = 4⏎\] ~ x+2y-z=4 ~ x+2y+z=4
The quotient is $3 - 2i$. ~ 3-2i ~ 2 ~ -2
The town has 48 250 people. ~ 48250 ~ 250 ~ 48
It costs 1 250 000 euros. ~ 1250000 ~ 0
It costs $12\ 500.75$ in all. ~ 12500.75 ~ 500.75
In 2020 250 people came. ~ - ~ 250 ~ 2020250
After day 3, 42 remain. ~ 42 ~ 3
He needs at least 7 buses. ~ - ~ 7
So 24 melons were not ready. ~ 24
So $x = 4$. ~ 4
Hence $a + b = 13$. ~ 13
The total is $3 \times 4 + 13 = 25$. ~ 25 ~ 13
Total = 5 eggs x 5 days = 25 eggs ~ 25
So he pays 5 x 5 = $25. ~ 25
The rope is 5m long. ~ 5
She earns $15/hour. ~ 15
It moves at 12 m/s. ~ 12
It goes from $5 to $10. ~ - ~ 10 ~ 5
He finishes in 3rd place. ~ 3
There are 42 ways to pick $a_1$. ~ 42 ~ 1
- Total: **42** ~ 42
The profit is 25% (of the cost). ~ 25
The walk takes 2.5 hours, a long time. ~ 2.5
"""

BOXES = r"""
It is one of $\boxed{12}$, $\boxed{13}$, $\boxed{14}$. ~ - ~ 14 ~ 12
\boxed{12} \boxed{13} \boxed{14} ~ - ~ 14
\boxed{12}⏎\boxed{13}⏎⏎\boxed{14} ~ - ~ 14
\[\boxed{12}\]⏎\[\boxed{14}\] ~ - ~ 14
1. \boxed{12}⏎2. \boxed{14} ~ - ~ 14
- $\boxed{12}$⏎- $\boxed{14}$ ~ - ~ 14
\boxed{12}; \boxed{14}; \boxed{14} ~ - ~ 14
\boxed{12} apples or \boxed{14} apples ~ - ~ 14
\boxed{12 \text{ or } \boxed{14}} ~ - ~ 14
\boxed{\boxed{14} \text{ or } 12} ~ - ~ 14
\boxed{12, \boxed{\boxed{14}}} ~ 12, 14 ~ 14
\boxed{7 + 7 = \boxed{14}} ~ 14
\boxed{\boxed{1,400}} ~ 1400
\boxed{\text{Tom and Ann have } \boxed{14}} ~ 14
\boxed{\text{So, it is } \boxed{14}} ~ 14
Maybe \boxed{12}, or perhaps \boxed{14}. ~ - ~ 14
It could be \boxed{12}. It could also be \boxed{14}. ~ - ~ 14
Guess 1: \boxed{12}⏎Guess 2: \boxed{14} ~ - ~ 14
<answer>12</answer><answer>14</answer> ~ - ~ 14
<answer>12</answer> or <answer>14</answer> ~ - ~ 14
The roots are $\boxed{3}$ and $\boxed{-8}$. ~ -8, 3 ~ -8 ~ 3, -8, 1 ~ 3, 8
So $x = \boxed{3}$ or $x = \boxed{-8}$. ~ 3, -8 ~ -8
\boxed{1}, \boxed{2}, and \boxed{5} ~ \{1,2,5\} ~ 2,5
$\boxed{x=3} \quad \text{and} \quad \boxed{x=-8}$ ~ 3,-8 ~ -8
So $y = \boxed{9}$ and $x = \boxed{2}$. ~ (2,9) ~ (9,2)
The points are \boxed{(1,2)} and \boxed{(3,4)}. ~ (3,4),(1,2) ~ (3,4)
The minimum is \boxed{3}.⏎⏎The maximum is \boxed{7}. ~ 3, 7 ~ 3, 8
The minimum is \boxed{3}.⏎⏎The maximum is \boxed{7}. ~ 7 ~ 3
First \boxed{3}. No, that was a mistake: it is \boxed{-8}. ~ -8 ~ 3,-8
One root is \boxed{3}, another is \boxed{-8}. In all: \boxed{3, -8}. ~ 3,-8
The discriminant is \boxed{121}, so the roots are \boxed{3} and \boxed{-8}. ~ 3,-8 ~ 121
So \boxed{\frac12}, or \boxed{0.5}. ~ 0.5
So \boxed{\frac12}⏎\boxed{0.5} ~ 0.5
We get \boxed{\frac{6}{4}} = \boxed{1.5}. ~ 1.5
So $a = \boxed{3}$, $b = \boxed{4}$, $a + b = \boxed{7}$. ~ 7 ~ 4
I get \boxed{12}.⏎⏎**Final Answer**⏎\boxed{14} ~ 14 ~ 12
It takes \boxed{120} minutes, which is \boxed{2} hours. ~ 2
"""

SENTENCES = r"""
Final answer: The chance of 3 sixes, given fair dice, is 1/216. ~ 1/216 ~ 3
Answer: The chance of 2 heads when the coin is fair is 1/4. ~ 1/4 ~ 2
Answer: The number of ways to seat 5 people, where order matters, is 120. ~ 120 ~ 5
Answer: The sum of the first 10 terms, as computed above, is 55. ~ 55 ~ 10
Answer: The remainder when 100 is divided by 7 is 2. ~ 2 ~ 100 ~ 7
Answer: The area of the 4 squares which remain is 36. ~ 36 ~ 4
Answer: Rolling 3 sixes, given fair dice, has probability 1/216. ~ 1/216 ~ 3
Answer: The cost of 6 pens, since each is $2, comes to $12. ~ 12 ~ 6 ~ 2
Answer: The probability is 1/216 for 3 dice. ~ 1/216 ~ 3
Answer: There are 42 apples in 3 bags. ~ 42 ~ 3
Final Answer: The value of $t$ for which the lines are parallel is $7$. ~ 7
Answer: The value of $f(x)$ when $x = 2$ is $11$. ~ 11 ~ 2
Answer: The value of y when x is 3 is 7. ~ 7 ~ 3
Answer: The smallest $n$ such that $n^2 > 50$ is $8$. ~ 8 ~ 50
Answer: The length of $AB$, given that $BC = 4$, equals $5$. ~ 5 ~ 4
Answer: The point where $y = 0$ is $(3, 0)$. ~ (3,0) ~ 0
Answer: The chance of 1 or 2 heads is 3/4. ~ 3/4 ~ 2
Answer: The number of primes between 10 and 20 is 4. ~ 4 ~ 20
Answer: When $x = 2$, the area is 12. ~ 12 ~ 2
Answer: Given 3 bags, Tom has 12 apples. ~ 12 ~ 3
Answer: Since 6 times 7 is 42, she keeps 40. ~ 40 ~ 42
Answer: The minimum is 7 when $x$ is 3. ~ 7 ~ 3
Answer: The minimum value of $f$ is 7, which occurs when $x = 3$. ~ 7 ~ 3
Answer: The sum of the roots is 7, because the second coefficient is -7. ~ 7 ~ -7
Answer: Tom has 5 apples, which is 2 more than Ann has. ~ 5 ~ 2
Answer: The farmer makes $18 when the price is $2. ~ 18 ~ 2
Answer: Tom is 5 years older, so he has lived 12 years. ~ 12 ~ 5
Answer: The number of boxes that are 5 cm wide is 12. ~ 12 ~ 5
Answer: The value of $x$ for which it holds is 3 or 4. ~ - ~ 3 ~ 4
Answer: The value of $x$ is 3, or maybe it is 4. ~ - ~ 3 ~ 4
Answer: The value of $x$ when $y = 1$ is not 3. ~ - ~ 3 ~ 1
Answer: The values of $x$ for which $f(x) = 0$ are 2 and 5. ~ 2,5 ~ 0 ~ 5
Answer: The width is 3 and the length is 4. ~ - ~ 3
Answer: The total cost is 2 hours 30 minutes. ~ - ~ 2
\boxed{\text{Answer: } 12} ~ 12
$\text{Answer: } 12$ ~ 12
所以答案是 12。 ~ 12
共有3组，答案：小明有12个苹果。 ~ 12 ~ 3
答案是3或4。 ~ - ~ 3 ~ 4
"""

REASONING = r"""
[THINK]First \boxed{11}. No.[/THINK]The answer is 12. ~ 12 ~ 11
<thinking>\boxed{11}</thinking> It is 12. ~ 12 ~ 11
<reasoning>⏎\boxed{11}⏎</reasoning>⏎<answer>12</answer> ~ 12 ~ 11
<Thought>\boxed{11}</Thought><Output>12</Output> ~ 12 ~ 11
<scratchpad>#### 11</scratchpad>12 ~ 12 ~ 11
<|begin_of_thought|>\boxed{11}<|end_of_thought|><|begin_of_solution|>It is 12.<|end_of_solution|> ~ 12 ~ 11
◁think▷\boxed{11}◁/think▷It is 12. ~ 12 ~ 11
<seed:think>\boxed{11}</seed:think>It is 12. ~ 12 ~ 11
<|START_THINKING|>\boxed{11}<|END_THINKING|>It is 12. ~ 12 ~ 11
<|channel|>analysis<|message|>\boxed{11}<|end|><|start|>assistant<|channel|>final<|message|>It is 12. ~ 12 ~ 11
\boxed{11}[/THINK]It is 12. ~ 12 ~ 11
[THINK]So \boxed{11}, but let me see ~ - ~ 11
<think><reasoning>hm</reasoning> \boxed{11} ~ - ~ 11
<think>I should use <reasoning> tags.</think> \boxed{12} ~ 12
With scores[thought] we get \boxed{12}. ~ 12
"""


@pytest.mark.parametrize("case", cases(FRAGMENTS) + cases(BOXES) + cases(SENTENCES) + cases(REASONING), ids=str)
def test_a_reply_earns_the_value_that_it_states_and_no_other(verdict, case):
    reply, right, *wrong = case
    paid = [gold for gold in (right, *wrong) if gold != "-" and verdict(gold, reply).correct]
    assert paid == [right] * (right != "-")


GASES = ["Oxygen", "Nitrogen", "Chlorine", "Water vapour"]
CHOICES = r"""
So $\boxed{v=\sqrt{2gh}}$.⏎⏎**Answer: C** ~ C
So $\boxed{A = \pi r^2}$. The answer is (D). ~ D
So $\boxed{42}$, which corresponds to option C. ~ C
So $\boxed{x}$ cancels.⏎#### B ~ B
So $\boxed{2a}$.⏎<answer>B</answer> ~ B
The correct option is C, since $\boxed{v = 3}$. ~ C
So $\boxed{B}$. Some would say the answer is C. ~ B
So $\boxed{A = \pi r^2}$. ~ -
So $\boxed{v=3}$.⏎Answer: B or C ~ -
\boxed{A} \boxed{B} \boxed{C} \boxed{D} ~ -
\boxed{A} or \boxed{B}, so the answer is unclear. ~ -
B. Nitrogen ~ B
(B) nitrogen. ~ B
**D) Water vapour** ~ D
B: Nitrogen ~ B
Option B ~ B
Nitrogen ~ B
B. Nitrogen⏎⏎It has a triple bond. ~ B
It has a triple bond.⏎⏎**B. Nitrogen** ~ B
B. Oxygen ~ -
A. Oxygen⏎B. Nitrogen⏎C. Chlorine⏎D. Water vapour ~ -
A. Oxygen B. Nitrogen ~ -
Answer: A. Oxygen B. Nitrogen C. Chlorine ~ -
A. Oxygen is too reactive. ~ -
A gas like that is rare. ~ -
Only the second is inert. The correct option is B. ~ B
The best choice here is (C). ~ C
So the answer must be **D**. ~ D
The answer would be option A. ~ A
Answer: A⏎⏎B. Nitrogen is inert, unlike it. ~ A
Answer:⏎A. Oxygen⏎B. Nitrogen⏎C. Chlorine ~ -
The correct answer to this one is B. ~ B
Option B is correct. ~ B
A is too reactive, so B is the correct answer. ~ B
Thus (C) is the best choice. ~ C
I choose D. ~ D
I'd go with option B, as it is inert. ~ B
Correct option: B ~ B
It is inert. Hence, option B. ~ B
The answer is the inert gas, which is option B. ~ B
The correct option is A. Wait, it reacts. The correct option is B. ~ B
The correct option is B or C. ~ -
The correct option is not B. ~ -
The incorrect option is B. ~ -
Option B is not correct. ~ -
If option B is correct, the gas is inert. ~ -
I cannot tell whether the correct option is B. ~ -
Option A is correct. Option B is correct. Option C is correct. ~ -
Either A or B is correct. ~ -
The correct option is a matter of taste. ~ -
The first option is A. ~ -
两边平方后可得结果。⏎答案：C ~ C
所以答案是B。 ~ B
正确答案为（D） ~ D
故选：A． ~ A
**答案：** C ~ C
【答案】B ~ B
答案是C选项，因为A不对。 ~ C
答案：Ｃ ~ C
答案是A或B ~ -
答案：A、C ~ -
答案：AC ~ -
答案不是B ~ -
"""


@pytest.mark.parametrize(("reply", "letter"), cases(CHOICES))
def test_a_reply_earns_the_letter_that_it_chooses_and_no_other(verdict, reply, letter):
    paid = [gold for gold in "ABCD" if verdict(gold, reply, "choice", options=GASES).correct]
    assert paid == [letter] * (letter != "-")


@pytest.mark.parametrize(
    "case",
    cases(r"""
<answer>) ] ></answer> ~ ) ] > ~ ] ] > ~ > ~ ) > ]
<answer>)]></answer> ~ ) ] > ~ ) ]
The answer is } ] ). ~ } ] ) ~ ] )
Answer: `] } >` ~ ] } > ~ ] >
\boxed{) \} ]} ~ ) } ] ~ ) ]
Answer: (a+b)*c ~ (a + b) * c ~ a+(b*c)
Answer: f(g(x), y) ~ f(g(x),y) ~ f(g(x, y))
Answer: [[1, 2], [3]] ~ [[1,2],[3]] ~ [[1],[2,3]]
Answer: [0, 1) ~ [0,1) ~ [0, 1] ~ (0, 1)
Answer: 1, 2, 3 ~ [1, 2, 3] ~ [1, 3, 2]
Answer: Paris, Texas ~ Paris (Texas)
Answer: (Paris) ~ Paris
Answer: ** ~ - ~ ++
"""),
    ids=str,
)
def test_brackets_count_in_a_text_that_is_made_of_them(verdict, case):
    reply, right, *wrong = case
    assert [gold for gold in (right, *wrong) if verdict(gold, reply, "text").correct] == [right] * (right != "-")


def test_a_gold_that_is_a_json_list(tmp_path, reward_manager):
    labelled = [
        ([3, 0, 8, 1], "The answer is [3, 0, 8, 1].", True),
        ([3, 0, 8, 1], "\\boxed{3, 0, 8, 1}", True),
        ([3, 0, 8, 1], "The answer is [0, 3, 8, 1].", False),
        ([3, 0, 8, 1], "The answer is [3, 0, 8].", False),
        ([100, 250], "\\boxed{[100,250]}", True),
        ([0.5, -2], "So we get [1/2, -2].", True),
        ([7], "<answer>[7]</answer>", True),
        ([[1, 2], [3, 4]], "\\boxed{[[1, 2], [3, 4]]}", True),
        ([[1, 2], [3, 4]], "\\boxed{[[1, 3], [2, 4]]}", False),
        ("2, 5", "\\boxed{[2, 5]}", False),
    ]
    records = [{"grader": "math", "answer": gold, "response": reply} for gold, reply, _ in labelled]
    (tmp_path / "lists.jsonl").write_text("\n".join(map(json.dumps, records)))
    verdicts = reward_manager.judge(read_responses(str(tmp_path / "lists.jsonl"), ReadingSettings(), None, True))
    assert [verdict.correct for verdict in verdicts] == [label for _, _, label in labelled]


TWICE, THRICE = "def twice(n):\n    return 2 * n", "def twice(n):\n    return 3 * n"
CALLED = {"asserts": ["assert twice(5) == 10"]}
PRINTED = {"tests": [{"input": "5", "output": "10"}]}


@pytest.mark.parametrize(
    ("blocks", "grading", "chosen"),
    [
        ([TWICE, "def test_twice():\n    assert twice(3) == 6\ntest_twice()"], CALLED, 0),
        ([TWICE, "import unittest\nclass T(unittest.TestCase):\n    def test(self): twice(1)"], CALLED, 0),
        ([TWICE, "def main():\n    print(twice(int(input())))"], {"function": "twice", **PRINTED}, 0),
        ([TWICE, "def check(f):\n    assert f(1) == 2"], {"asserts": ["def check(f): f(1)\ncheck(twice)"]}, 0),
        (["def test_equal(a): return a", "def demo(): test_equal(1)"], {"asserts": ["assert test_equal(1)"]}, 0),
        (["print(2 * int(input()))", "def test_it():\n    assert run('1') == '2'"], PRINTED, 0),
        ([TWICE, THRICE, "def test_twice():\n    assert twice(3) == 9"], CALLED, 1),
        ([THRICE, TWICE + "\ndef test_twice():\n    assert twice(3) == 6"], CALLED, 1),
    ],
)
def test_the_last_solution_is_run_and_not_its_tests(blocks, grading, chosen):
    reply = "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)
    assert find_program(AnswerText(reply, problem=Problem("p", (), "", "code", grading))) == blocks[chosen]
