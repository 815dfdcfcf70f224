// This view shows the n-grams that a run strengthened and weakened, and where each occurs.

const MOST_OCCURRENCES = 60;
const CONTEXT_TOKENS = 9;
const RANKINGS = [["salient_score", "By credit received"], ["score", "By link to the outcome"]];
const patternChoice = { ranking: "salient_score", number: null };

const visible = (text) => text.replaceAll("\n", "↵");

function occurrencesByPattern() {
  const found = content.patterns.map(() => []);
  for (const group of content.sample.groups.filter(({ age }) => age == null)) { // A replayed group would count twice.
    for (const response of group.responses) {
      for (const [number, start] of response.ngrams) found[number].push({ group, response, start });
    }
  }
  return found;
}

function patternsView() {
  const occurrences = occurrencesByPattern();
  const [lists, where, explanation] = [el("div.columns"), el("div.card.occurrences", { "aria-live": "polite" }), el("p.note")];

  function choose(number) {
    patternChoice.number = number;
    remember("patterns", null, patternChoice);
    for (const button of lists.querySelectorAll("button")) button.setAttribute("aria-current", +button.value === number);
    fill(where, number == null ? "No pattern has a score yet." : concordance(number, occurrences[number]));
  }

  function rank(ranking) {
    patternChoice.ranking = ranking;
    const score = (number) => content.patterns[number][ranking];
    const numbers = [...content.patterns.keys()].sort((a, b) => Math.abs(score(b)) - Math.abs(score(a)));
    const row = (number) => el("button", { type: "button", value: number, style: `--size:${Math.abs(score(number) / score(numbers[0]))}`,
      onclick: () => {
        choose(number);
        where.scrollIntoView({ block: "nearest" });
      } }, el("code", null, visible(content.patterns[number].text)), el("span", null, signed(score(number), 1)));
    const sides = [1, -1].map((sign) => numbers.filter((number) => sign * score(number) > 0).slice(0, 40));
    const titles = ranking === "score" ? ["with right answers", "with wrong answers"] : ["strengthened", "weakened"];
    fill(lists, sides.map((side, place) =>
      el("div.column", null, el("h3", null, titles[place]), el(place ? "div.card.ngrams.down" : "div.card.ngrams.up", null, side.map(row)))));
    fill(explanation, "In a group, an n-gram scores the log ratio of how often right and wrong responses hold it. ",
      ranking === "score" ? "These are its sums over all groups." : "These are its sums over the groups in which it was salient, and so got credit.");
    choose(sides.flat().includes(patternChoice.number) ? patternChoice.number : sides.flat()[0]);
  }

  if (RANKINGS.some(([name]) => name === asked().get("ranking"))) {
    Object.assign(patternChoice, { ranking: asked().get("ranking"), number: Number(asked().get("number")) });
  }
  rank(patternChoice.ranking);
  return el("section", null,
    el("div.toolbar", null, choice("Ranking", RANKINGS, patternChoice.ranking, rank)), explanation, el("div.patterns", null, lists, where));
}

function concordance(number, occurrences) {
  const pattern = content.patterns[number], n = pattern.tokens.length;
  const responses = [...new Set(occurrences.map(({ response }) => response))];
  const line = ({ group, response, start }) => {
    const text = (from, to) => visible(response.tokens?.slice(Math.max(0, from), to).join("") ?? "");
    const follow = () => Object.assign(filters, { search: "", outcome: "all", ngram: number });
    return el("a", { href: address("rollouts", group), onclick: follow },
      el("small", null, `step ${group.step}`),
      isJudged(response) ? tick(response.correct, "") : el("span"),
      el("span.text", null, text(start - CONTEXT_TOKENS, start), el("mark", null, visible(pattern.text)), text(start + n, start + n + CONTEXT_TOKENS)));
  };
  const stride = Math.ceil(occurrences.length / MOST_OCCURRENCES);
  return [
    el("h2", null, el("code", null, visible(pattern.text))),
    el("p.note", null,
      `${signed(pattern.salient_score, 1)} over the ${count(pattern.salient_groups, "group")} in which it was salient; `,
      `${signed(pattern.score, 1)} over all ${count(pattern.groups, "mixed group")} that held it. `,
      occurrences.length
        ? `On this page it occurs ${count(occurrences.length, "time")}, in responses ${tally(responses).replace(/^(.*) right$/, "of which $1 are right").replace(/^mean reward/, "with a mean reward of")}.`
        : "It does not occur in this page's sample of rollouts.",
      stride > 1 && ` One in ${stride} is listed.`),
    occurrences.filter((_, place) => place % stride === 0).map(line),
  ];
}
