// A run's verdict says how its held-out score changed, over all its problems and on each named set.

/** Returns how to name, read and write the score of evaluations like this one: the accuracy, or else the mean reward. */
function measureOf(evaluation) {
  const [key, name] = evaluation.accuracy == null ? ["reward", "mean reward"] : ["accuracy", "accuracy"];
  const scored = key === "reward";
  return {
    scored, name,
    format: scored ? figure : percent,
    formatGain: scored ? (value) => signed(value, 3) : (value) => signed(100 * value, 1),
    unit: scored ? "" : " points",
    read: (result) => result && [result[key], result[`${key}_interval`]],
  };
}

/** Returns the first evaluation, the last one after it and that one's step. Any of them may be missing. */
function endsOf(evaluations) {
  const [step, after] = Object.entries(evaluations).findLast(([at]) => at > 0) ?? [];
  return { before: evaluations[0], after, step };
}

function changeInWords(title, { evaluations, change }) {
  const { before, after, step } = endsOf(evaluations);
  const { format, read } = measureOf(after ?? before);
  const [from, to] = [before, after].map((result) => format(read(result)?.[0]));
  if (!after) return `${title} starts at ${from}; there is no later evaluation yet`;
  if (!change) return `${title} is ${to} after ${count(+step, "step")}`;
  return {
    better: `${title} rose from ${from} to ${to}`,
    worse: `${title} fell from ${from} to ${to}`,
    "cannot tell": `${title} went from ${from} to ${to}, which may be chance`,
  }[gainOf(change).verdict];
}

function unjudgedNote(before, after) {
  const unjudged = (before?.unjudged ?? 0) + (after?.unjudged ?? 0);
  return unjudged > 0 && el("b", null, ` ${count(unjudged, "response")} got no reward, and the scores leave them out.`);
}

function verdict(warnings) {
  const { change, by_grader: byGrader } = content;
  const { before, after, step } = endsOf(content.evaluations);
  const any = after ?? before;
  if (!any) {
    const fix = content.settings.eval_data ? "Its first evaluation has not ended." : "Train with --eval-data for a verdict.";
    return el("section", null, el("h2.headline", null, "This run has no held-out evaluation"), el("p.note", null, fix), warnings);
  }
  const { scored, name, format, formatGain, unit, read } = measureOf(any);
  const title = scoreTitle(name);
  const sets = content.held_out_sets.length;
  const tokens = (result) => result && [result.tokens, result.tokens_interval];
  const passes = (result) => result && [result.pass_at_k[any.samples], result.pass_at_k_intervals[any.samples]];
  const sampling = any.temperature ? `${count(any.samples, "response")} to each at temperature ${any.temperature}` : "greedy";
  return el("section", null,
    el("h2.headline", null, changeInWords(sets > 1 ? `${title} over ${sets} sets` : title, content)),
    byGrader && el("p.by-grader", null, changeInWords("The grader is no part of the reward. Its accuracy", byGrader), "."),
    content.overlap_note && el("p.note", null, el("b", null, content.overlap_note)),
    warnings,
    el("p.note", null, `${count(any.problems, "problem")}, ${sampling}. Intervals are 95%, over problems, and changes `,
      "are paired. One run speaks of these two models, not of the method.", unjudgedNote(before, after)),
    el("div.tiles", null,
      tile(title, read(before), read(after), step, format, change && gainOf(change), formatGain, unit),
      byGrader && graderTile(byGrader),
      any.samples > 1 && !scored &&
        tile(`pass@${any.samples}`, passes(before), passes(after), step, percent, change?.pass_at_k_difference, formatGain, unit),
      tile("Tokens per response", tokens(before), tokens(after), step, (value) => fixed(value, 1),
        change?.tokens_difference, (value) => signed(value, 1), " tokens"),
      content.best && bestTile(content.best, format)),
    changeLinks());
}

/** Links to the lists of the problems that changed between the first evaluation and the last. */
function changeLinks() {
  const { evaluations } = content.held_out_responses;
  if (evaluations.length < 2) return el("p.links", null, link("held-out", null, "Read the responses"));
  return el("p.links", null, ["better", "worse"].map((change) =>
    el("a", { href: `#held-out?change=${change}` }, `${changeNames()[change]}: ${count(evaluations.at(-1).changes[change] ?? 0, "problem")}`)));
}

const changeLine = (difference, format, unit) => [el("b", null, format(difference.mean), unit), ` (${interval(difference.interval, format)})`];

function tile(title, before, after, step, format, difference, formatChange, unit) {
  const side = (label, pair) => pair && el("div.side", null, el("span", null, label), el("p", null, withInterval(...pair, format)));
  return el("div.card.tile", null,
    el("h3", null, title),
    el("div.sides", null, side("Before", before), before && after && el("span.arrow", null, "→"), side(`After step ${step}`, after)),
    difference && el("p.change", null, changeLine(difference, formatChange, unit)));
}

function graderTile({ evaluations, change }) {
  const { before, after, step } = endsOf(evaluations);
  const { format, formatGain, unit, read } = measureOf(after ?? before);
  return tile(scoreTitle("accuracy by the grader"), read(before), read(after), step, format, change && gainOf(change), formatGain, unit);
}

const bestTile = ({ step, score, saved }, format) =>
  el("div.card.tile.best", null,
    el("h3", null, "Best checkpoint"),
    el("div.sides", null, el("div.side", null, el("span", null, `After step ${step}`), el("p", null, format(score)))),
    el("p.change", null, saved ? [el("code", null, "export --step best"), " takes it."] : "It was not saved: train with --keep-best.",
      " It was chosen on these problems, so its score is optimistic."));

function heldOutSet(set, place) {
  const { before, after } = endsOf(set.evaluations);
  const any = after ?? before;
  const { scored, name, format, formatGain, unit, read } = measureOf(any);
  const scores = Object.values(set.evaluations).map(read);
  const line = {
    label: name, ...look(place),
    x: Object.keys(set.evaluations).map(Number),
    y: scores.map(([value]) => value ?? null),
    low: scores.map(([, ends]) => ends?.[0] ?? null),
    high: scores.map(([, ends]) => ends?.[1] ?? null),
  };
  const size = `${count(any.problems * any.samples, "response")} to ${count(any.problems, "problem")}`;
  const card = chart(set.name, [line], { format, note: scored ? `The mean of ${size}.` : `Out of ${size}.`, onPick: (step) => openHeldOut(step, set.name) });
  const gain = set.change && gainOf(set.change);
  const badge = { better: "span.badge.right", worse: "span.badge.wrong" }[gain?.verdict] ?? "span.badge";
  if (gain) card.querySelector("figcaption").append(el(badge, null, gain.verdict));
  card.querySelector("figcaption").after(el("p.set-verdict", null,
    changeInWords(scored ? "Mean reward" : "Accuracy", set), gain ? [": ", changeLine(gain, formatGain, unit), "."] : ".",
    any.in_training > 0 && el("small", null, any.held_out
      ? ` ${count(any.in_training, "more problem is", "more problems are")} also in training, and left out.`
      : " Its problems are also in training, so this is no held-out score."),
    unjudgedNote(before, after)));
  return card;
}

function heldOutSets() {
  const sets = content.held_out_sets;
  const note = sets.length > 1 && `Each set is judged by itself. The intervals of the changes are 95% for all ${sets.length} sets at once (Bonferroni).`;
  return sets.length > 0 && section("Each held-out set", note, el("div.charts.sets", null, sets.map(heldOutSet)));
}
