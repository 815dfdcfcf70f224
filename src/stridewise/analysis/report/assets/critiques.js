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
    el("div.text", null, marked(text.trim())),
    review.analyses[place] ? el("blockquote", null, marked(review.analyses[place].trim())) : null,
    branches(place + 1, place === failure)));
  const judged = review.final == null ? "The critique has no verdict that can be read." : `The verifier judged it ${review.final ? "right" : "wrong"}.`;
  return el("div.solution", null,
    el("p", null, `The solution is ${review.right ? "right" : "wrong"}. ${judged}`,
      !review.verdicts.length && " It did not give one verdict for each step."),
    el("ol", null, steps));
}

const rawCritique = (review) => el("details", null, el("summary", null, "The critique as it was written"), el("div.text", null, marked(review.critique)));

function redirections(group, paint) {
  const review = reviewOf(group);
  const branches = (step, failed) => critiquesView.bundle(group).filter((other) => reviewOf(other).anchor === step).map((branch) =>
    el("details.branch", { open: failed ? "" : null },
      el("summary", null, el("b", null, failed ? "Rewritten from this step" : "Continued after this step"), outcomeDots(branch.responses)),
      promptFold(branch, "This branch's prompt"),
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

function whyNoBranch(group) {
  const reviews = group.responses.map((response) => response.review), next = content.phases[group.step + 1];
  if (content.settings["feedback.use"] === "step-rewards") return "this method turns critiques into step rewards, and redirects nothing.";
  if (content.feedback?.branched.includes(reviews[0].case)) return `its branches were left off the page. Ask for them with --step ${group.step}-${group.step + 1}.`;
  if (next == null) return "the run has not gone past this step.";
  if (next !== "redirection") return "only the failures of the verifier step just before a redirection step are taken up.";
  return reviews.some((review) => review.final === false && review.verdicts.includes(false))
    ? "its prompts were too long for the context."
    : "no critique here both called it wrong and marked one of its steps as incorrect.";
}

/** Returns the first group of the next redirected failure, going round at the end. */
function nextBranched(group) {
  const { groups } = content.sample, place = groups.indexOf(group), own = reviewOf(group).case;
  return [...groups.slice(place), ...groups.slice(0, place)].find((other) =>
    isRedirection(other) && reviewOf(other).case !== own && critiquesView.bundle(other)[0] === other);
}

const critiquesView = {
  ownPrompts: isRedirection,
  accepts: (group) => reviewOf(group) != null,
  prefers: isRedirection,
  bundle: (group) => (isRedirection(group) ? sameCase(group).filter((other) => other.step === group.step) : [group]),
  draw(group, paint) {
    const redirected = isRedirection(group);
    const related = sameCase(group).find((other) => other.step !== group.step && isRedirection(other) !== redirected);
    const critique = group.responses.find((response) => response.isCritique), next = nextBranched(group);
    const why = critique && !critique.review.right && !related && whyNoBranch(group);
    return [
      el("p.note.links", null,
        critique && el("span", null, `These are critiques of one ${solutionOutcome(critique)} solution.`),
        why && el("span.unbranched", null, `It has no branch here: ${why}`),
        related && link("critiques", related, redirected ? "All critiques of this solution" : "The redirections of this solution"),
        next && link("critiques", next, "The next failure with a branch")),
      redirected ? redirections(group, paint) : critiques(group, paint),
    ];
  },
};
