// Ctrl-R's view shows each response's target pattern, its phrases, and its importance weight.

const trainingWeight = (response) => at(response.weight, chosenPlaces(response).next().value ?? 0) ?? 1;

function phraseList(response) {
  const said = ({ start, stop }) => response.tokens?.slice(start, stop).join("").trim() ?? `tokens ${start + 1} to ${stop}`;
  const phrases = new Map((response.phrases ?? []).map((phrase) => [said(phrase), phrase.pattern]));
  return phrases.size ? [...phrases].map(([text, pattern]) => el("span.said", null, el("code", null, text), ` ${pattern}`)) : "none";
}

const guideView = {
  colouring: "guide",
  accepts: (group) => group.responses.some((response) => response.log_weight != null || response.pattern),
  draw: (group, paint) => [
    table(["Response", "Guided to", "Phrases", "Raw weight, π / μ", "Weight in training"], paint.responses.map((response) => [
      !isJudged(response) ? `#${response.number}` : tick(response.correct, `#${response.number}`),
      response.pattern ?? "nothing",
      el("div.phrases", null, phraseList(response)),
      figure(Math.exp(response.log_weight ?? 0)),
      figure(trainingWeight(response)),
    ])),
    el("p.note", null, "Phrases are underlined. The guide's push is log μ − log π: how much likelier it made a token than the policy did."),
    rolloutsView.draw(group, paint),
  ],
};
