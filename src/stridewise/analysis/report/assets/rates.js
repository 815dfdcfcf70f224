// A rate is a metric from 0 to 100%. Its chart names it in words, and says what it is out of.

/** Each has the pattern of its metrics, its name, what it is out of, and the curve of `content.totals` that counts those. */
const RATES = [
  [/^accuracy$/, "right", "judged responses", "judged"],
  [/^grader\/accuracy$/, "right", "responses", "responses"],
  [/^grader\/no_answer$/, "with no answer for the grader", "responses", "responses"],
  [/^cut_off$/, "cut off at the length limit", "responses", "responses"],
  [/^no_answer$/, "with no answer", "responses", "responses"],
  [/^uniform_groups$/, "one reward throughout", "groups", "groups"],
  [/^repetition$/, "repeated within a turn", "the policy's n-grams"],
  [/^clip_fraction$/, "clipped", "trained tokens", "trained_tokens"],
  [/^truncated$/, "importance weight capped", "trained tokens", "trained_tokens"],
  [/^effective_share$/, "effective sample size", "responses", "responses"],
  [/^potential_drops$/, "the potential fell", "segments", "segments"],
  [/^pattern_rate$/, "with a phrase of the library", "responses", "responses"],
  [/^choice\/(.*)/s, "$1", "the selector's probability, over the step's responses"],
  [/^unparsable$/, "no final verdict", "critiques", "critiques"],
  [/^well_formed$/, "a verdict for each step", "critiques", "critiques"],
  [/^verifier_accuracy_right$/, "right solutions accepted", "critiques of right solutions", "critiques_of_right"],
  [/^verifier_accuracy_wrong$/, "wrong solutions rejected", "critiques of wrong solutions", "critiques_of_wrong"],
  [/^critique_helped$/, "with a right branch", "redirected failures", "redirected"],
  [/^correction_rate$/, "solved by redirection", "stuck problems", "stuck_problems"],
  [/^correction_control$/, "solved by as many plain retries", "stuck problems", "stuck_problems"],
  [/^curriculum\/repeats$/, "drawn before", "problems", "groups"],
  [/^curriculum\/problems\/(.*)/, "$1", "all training problems"],
  [/^curriculum\/draws\/(.*)/, "$1", "the probability of the next draw"],
  [/^prefix\/share$/, "revealed", "a worked solution, as a mean over the step's groups"],
  [/^distill\/hinted$/, "with a hint", "the step's responses"],
  [/^agent\/failed$/, "failed, and not judged", "episodes", "responses"],
  [/^agent\/unfinished$/, "out of calls or context", "episodes", "responses"],
  [/^replay\/share$/, "replayed", "the groups that the step learned from"],
  [/^tools\/used$/, "with a call", "judged episodes", "judged"],
  [/^subject\/(.*)\/accuracy$/s, "$1", "the step's responses to each subject"],
];

function rateOf(key) {
  const [pattern, name, of, total] = RATES.find(([pattern]) => pattern.test(key)) ?? [];
  return pattern && { name: key.replace(pattern, name), of, total };
}

const formatOf = (key) => (rateOf(key) ? percent : figure);

/** Returns the total behind each point of a rate's curve. On a verifier step, only critiques form groups. */
function totalsOf({ total }, phase, curve) {
  const totals = phase === "verifier" && total === "groups" ? null : content.totals?.[total]?.[phase];
  const byStep = new Map(totals?.x.map((step, place) => [step, totals.y[place]]));
  return curve.x.map((step) => byStep.get(step));
}

/** Says what lines with an `of` are out of, and how many of those a step has if they have `totals`. */
function outOf(lines) {
  const rates = lines.filter((line) => line.of && line.x?.length);
  const parts = [...new Set(rates.map((line) => line.of))].map((of) => {
    const totals = rates.filter((line) => line.of === of).flatMap((line) => line.totals ?? []).filter((total) => total != null);
    const ends = new Set([Math.min(...totals), Math.max(...totals)].map((total) => Math.round(total).toLocaleString("en")));
    return totals.length ? `${[...ends].join(" to ")} ${ends.has("1") && ends.size === 1 ? of.replace(/s\b/, "") : of} a step` : of;
  });
  return parts.length > 0 && `Out of ${parts.join(", and of ")}.`;
}
