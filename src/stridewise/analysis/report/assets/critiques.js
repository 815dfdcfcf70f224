// This view shows a solution with its critique, its first failure, and the redirections that branch from it.

const reviewOf = (group) => group.responses.find((response) => response.review)?.review;
const isRedirection = (group) => reviewOf(group)?.anchor != null;

/** Returns the groups of each solution that the verifier critiqued or the generator was redirected on. */
const cases = new Map();
for (const group of content.sample?.groups ?? []) {
  const name = reviewOf(group)?.case;
  if (name != null) cases.set(name, [...(cases.get(name) ?? []), group]);
}
const sameCase = (group) => cases.get(reviewOf(group).case);

/** `branches(step)` gives what to show under a step, counted from 1. */
function critiquedSolution(review, branches = () => null) {
  const failure = review.verdicts.indexOf(false);
  const steps = review.steps.map((text, place) => el(place === failure ? "li.failure" : "li", null,
    el("p.facts", null,
      el("b", null, `Step ${place + 1}`),
      place in review.verdicts && tick(review.verdicts[place], review.verdicts[place] ? "judged correct" : "judged incorrect"),
      place === failure && el("b", null, "first failure")),
    el("div.text", null, text.trim()),
    review.analyses[place] ? el("blockquote", null, review.analyses[place].trim()) : null,
    branches(place + 1, place === failure)));
  const judged = review.final == null ? "The critique has no verdict that can be read." : `The verifier judged it ${review.final ? "right" : "wrong"}.`;
  return el("div.solution", null,
    el("p", null, `The solution is ${review.right ? "right" : "wrong"}. ${judged}`,
      !review.verdicts.length && " It did not give one verdict for each step."),
    el("ol", null, steps));
}

const rawCritique = (review) => el("details", null, el("summary", null, "The critique as it was written"), el("div.text", null, review.critique));

function redirections(group, paint) {
  const review = reviewOf(group);
  const branches = (step, failed) => critiquesView.bundle(group).filter((other) => reviewOf(other).anchor === step).map((branch) =>
    el("details.branch", { open: failed ? "" : null },
      el("summary", null, el("b", null, failed ? "Rewritten from this step" : "Continued after this step"), outcomeDots(branch.responses)),
      passing(branch).map((response) => responseCard(response, paint))));
  return el("div.card", null, critiquedSolution(review, branches), rawCritique(review));
}

function critiques(group, paint) {
  const verifier = group.model === "verifier";
  return sideBySide(paint.responses, (response) => responseCard(response, paint, response.review && [
    critiquedSolution(response.review),
    el("details", null, el("summary", null, `The ${verifier ? "critique" : "solution"}'s tokens`), responseText(response, paint)),
    !verifier && rawCritique(response.review),
  ]));
}

const critiquesView = {
  accepts: (group) => reviewOf(group) != null,
  prefers: isRedirection,
  bundle: (group) => (isRedirection(group) ? sameCase(group).filter((other) => other.step === group.step) : [group]),
  draw(group, paint) {
    const redirected = isRedirection(group);
    const related = sameCase(group).find((other) => other.step !== group.step && isRedirection(other) !== redirected);
    return [
      el("p.note", null,
        group.model === "verifier" && "These are critiques of one solution. A right one is one whose final verdict is true. ",
        related && link("critiques", related, redirected ? "All critiques of this solution" : "The redirections of this solution")),
      redirected ? redirections(group, paint) : critiques(group, paint),
    ];
  },
};
