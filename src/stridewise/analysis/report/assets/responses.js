// This view shows a problem, and its right and wrong responses side by side.

const textOf = (response) => (response.text ??= response.tokens.join(""));

/** A run with no accuracy may still have stored a score of 1 or 0 as right or wrong, for its method's use. */
const isJudged = (response) => response.correct != null && content.has_accuracy;
const reasonOf = (response) => (isJudged(response) && !response.isCritique ? response.reason : outcomeOf(response));

/** A verifier's response is a critique. "Right" and "wrong" are kept for the solution that it is about. */
for (const group of content.sample?.groups ?? []) {
  for (const response of group.responses) {
    response.isCritique = group.model === "verifier" && response.review != null;
    response.promptTokens = group.prompt_tokens;
  }
}
const solutionOutcome = (critique) => (critique.review.right ? "right" : "wrong");

function outcomeOf(response) {
  if (response.isCritique) return response.review.final == null ? "no verdict" : response.correct ? "true verdict" : "false verdict";
  if (isJudged(response)) return response.correct ? "right" : "wrong";
  return response.reward == null ? "not judged" : "scored";
}

const tick = (right, words) => el(right ? "span.badge.right" : "span.badge.wrong", null, `${right ? "✓" : "✗"} ${words}`);

function tally(responses) {
  if (responses[0]?.isCritique) {
    const agreed = responses.filter((response) => outcomeOf(response) === "true verdict").length;
    return `${solutionOutcome(responses[0])} solution; ${agreed} of ${count(responses.length, "critique")} said so`;
  }
  const judged = responses.filter((response) => response.reward != null);
  const score = judged.every(isJudged)
    ? `${judged.filter((response) => response.correct).length} of ${judged.length} right`
    : `mean reward ${fixed(average(judged.map((response) => response.reward)))}`;
  const unjudged = responses.length - judged.length;
  return [judged.length > 0 && score, unjudged > 0 && `${unjudged} not judged`].filter(Boolean).join(", ");
}

const replayBadge = ({ age }) => age != null && el("span.badge.replayed", null, `replayed, ${count(age, "step")} old`);

const promptFold = (group, title) =>
  group.prompt != null && el("details.prompt", null, el("summary", null, title), el("div.text", null, group.prompt));

function problemCard(group, withPrompt) {
  const picture = (name, place) => (Object.hasOwn(content.sample.images, name)
    ? el("img", { src: content.sample.images[name], alt: `Image ${place + 1} of the problem` })
    : el("span.note", null, `Image ${place + 1} is missing, or too large for this page.`));
  const shown = group.responses.length;
  return el("div.card.problem", null,
    el("div.question", { tabindex: group.question.length > 400 ? 0 : null }, marked(group.question)),
    group.images.length > 0 && el("div.images", null, group.images.map(picture)),
    el("p.facts", null,
      replayBadge(group),
      group.subject && el("span.badge.subject", null, group.subject),
      group.answer !== "" && el("span", null, "gold answer ", el("code", null, group.answer)),
      group.problem !== group.question && el("span", null, group.problem),
      isRedirection(group) && el("span", null, "a redirection: the prompt shows a solution's first steps, with their critique"),
      shown < group.size && el("span", null, `${shown} of its ${group.size} responses fit on this page`)),
    withPrompt && promptFold(group, `The prompt as the ${group.model} saw it`),
    group.prompt == null && el("p.notice", null,
      "Tokens cannot be coloured, because this run has no vocabulary file. The same train command again writes it."));
}

/** Lists each reward function's unweighted score, unless there is only one, and that is the reward. */
function scoreFacts({ scores, reward }) {
  const named = Object.entries(scores ?? {});
  if (named.length === 1 && named[0][1] === reward) return null;
  return named.map(([name, score]) => el("span.score", null, el("code", null, name), ` ${figure(score)}`));
}

function responseCard(response, paint, body = responseText(response, paint)) {
  const { correct, cut_off: cutOff, extracted, reward, bonus, pattern } = response;
  return el("article.card.response", null,
    el("p.facts", null,
      isJudged(response) ? tick(correct, reasonOf(response)) : el("span.badge", null, reasonOf(response)),
      cutOff && reasonOf(response) !== "cut off" && el("span.badge", null, "cut off"),
      extracted != null && el("span", null, "answer ", el("code", null, extracted)),
      reward != null && el("span", null, `reward ${figure(reward)}${bonus ? `, ${signed(bonus)} of it a bonus` : ""}`),
      scoreFacts(response),
      el("span", null, count(response.length, "token")),
      response.revealed > 0 && el("span", null, `after ${response.revealed.toLocaleString("en")} revealed`),
      response.rows && el("span", null, count(response.rows.length + (response.rows[0].turn > 0), "row")),
      pattern && el("span", null, "guided to ", el("b", null, pattern)),
      response.log_weight != null && el("span", null, `weight ${figure(trainingWeight(response))}`),
      el("span.number", null, `#${response.number}`)),
    reward == null && el("p.notice", null, "It could not be judged, so training and the scores leave it out. ", response.detail && el("code", null, response.detail)),
    body);
}

/** Under a reward that says neither right nor wrong, responses are split at the group's mean. */
function sideOf(response) {
  const outcome = outcomeOf(response);
  return outcome !== "scored" ? outcome : response.grpo > 0 ? "above the mean" : "not above the mean";
}

function sideBySide(responses, draw) {
  const sides = ["right", "wrong", "true verdict", "false verdict", "no verdict", "above the mean", "not above the mean", "not judged"]
    .map((name) => [name, responses.filter((response) => sideOf(response) === name)])
    .filter(([, members]) => members.length);
  return el("div.columns", null, sides.map(([name, members]) =>
    el("div.column", null, el("h3", null, name, el("small", null, members.length)), members.map((response) => draw(response)))));
}

const rolloutsView = {
  accepts: () => true,
  draw: (group, paint) => [turnTable(paint), sideBySide(paint.responses, (response) => responseCard(response, paint))],
};
