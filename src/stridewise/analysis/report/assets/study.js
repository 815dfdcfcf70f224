// A study's view shows the verdict, the paired differences, and curves with bands over seeds.

const scoreName = () => (content.scored ? "mean reward" : "accuracy");
const formatScore = content.scored ? figure : percent;
const formatGain = (value) => (content.scored ? signed(value, 3) : signed(100 * value, 1));
const formatFlops = (value) => Number(value.toPrecision(3)).toExponential();
const armName = (name) => el("span.arm", null, swatch(look(content.arms.findIndex((arm) => arm.name === name))), name);

function studyOverview() {
  const { comparison, notes, diagnostics } = content;
  return [
    el("section", null,
      el("h2.headline", null, comparison ? studyHeadline(comparison) : "The arms cannot be compared yet"),
      diagnosticList(diagnostics, content.arms.some((arm) => arm.curves.reward) ? 1 : 0),
      el("p.note", null, content.held_out ? "On held-out problems. " : el("b", null, "On problems that are also in training. "),
        "Intervals are 95%, over seeds; for an arm with one seed, over problems."),
      levels(),
      el("ul.note", null, notes.map((note) => el("li", null, note)))),
    comparison?.claims.length > 0 && claims(comparison.claims),
    comparison && allDifferences(comparison),
    studyCurves(),
  ];
}

/** Returns the amount and the standings of each view. */
function viewsOf(comparison) {
  return {
    steps: { amount: count(comparison.step, "step"), standings: comparison.equal_steps },
    tokens: { amount: count(comparison.sampled_tokens ?? 0, "sampled token"), standings: comparison.equal_tokens },
    compute: { amount: `equal compute, ${formatFlops(comparison.flops ?? 0)} FLOPs`, standings: comparison.equal_compute },
  };
}

/** Shows the default view, then each named set in that view, and then the other views. */
function allDifferences(comparison) {
  const { [comparison.default_view]: first, ...others } = viewsOf(comparison);
  const inView = ({ amount, standings }) =>
    standings.length > 0 && differences(`Paired differences at ${amount}`, standings, comparison.problems);
  const onSet = ([name, { standings, problems }]) => differences(`On ${name}, at ${first.amount}`, standings, problems);
  return [inView(first), Object.entries(comparison.subjects).map(onSet), Object.values(others).map(inView)];
}

function claims(found) {
  const unit = ({ measure }) => (measure === "tokens" ? "% of tokens saved" : content.scored ? "100 × mean reward" : "points of accuracy");
  return section("Claims", "Each claim is one comparison, so its 95% interval is not widened for the others.", table(
    ["Claim", "Comparison", "Gain", "Verdict", "Seeds"],
    found.map((one) => [
      [one.claim, !one.named_first && el("small", null, "named after results were seen")],
      `${one.arm} against ${one.against}, at equal ${one.at}${one.subject ? `, on ${one.subject}` : ""}`,
      [withInterval(one.gain, one.interval, (value) => signed(value, 1)), el("small", null, unit(one))],
      el("b", null, one.verdict),
      [String(one.seeds), el("small", null, `${one.effect} points need ${one.seeds_needed ?? "over 1,000, or more problems"}`)],
    ])));
}

/** Says a claim's verdict as a sentence with both arms, the measure and the view. */
function claimSentence({ arm, against, measure, at, subject, verdict, effect }) {
  const onLength = measure === "tokens";
  const what = onLength ? "response length" : scoreName();
  const gain = onLength ? `${effect}% of tokens saved` : content.scored ? `${effect / 100} in mean reward` : `${effect} points of accuracy`;
  const sentences = {
    better: onLength ? `${arm} has shorter responses than ${against}` : `${arm} is better than ${against} in ${what}`,
    worse: onLength ? `${arm} has longer responses than ${against}` : `${arm} is worse than ${against} in ${what}`,
    "cannot tell": `${arm} cannot be distinguished from ${against} in ${what}`,
  };
  const sentence = sentences[verdict] ?? `${arm} has no gain above ${gain} over ${against}`;
  return `${sentence}${subject ? ` on ${subject}` : ""}, at equal ${at}`;
}

function studyHeadline(comparison) {
  const { baseline, default_view: at, claims: named } = comparison;
  if (named.length) return named.map((one) => el("div", null, claimSentence(one)));
  const [, ...others] = viewsOf(comparison)[at].standings;
  const found = ["better", "worse"].flatMap((word) => {
    const arms = others.filter((standing) => gainOf(standing).verdict === word).map((standing) => standing.arm);
    return arms.length ? [`${new Intl.ListFormat("en").format(arms)} ${arms.length > 1 ? "are" : "is"} ${word} than ${baseline}`] : [];
  });
  const unseeded = others.some((standing) => gainOf(standing).over === "problems");
  return `At equal ${at}${unseeded ? " and on one seed" : ""}, ${found.join("; ") || `no arm can be distinguished from ${baseline}`} in ${scoreName()}`;
}

function levels() {
  const cell = (estimate, format) => (estimate ? withInterval(estimate.value, estimate.interval, format) : DASH);
  const tokens = (value) => fixed(value, 1);
  const name = content.scored ? "Mean reward" : "Accuracy";
  return table(["Arm", "Seeds", `${name} before`, `${name} after`, "Tokens before", "Tokens after"],
    content.arms.map(({ name, seeds, before, after }) => [
      armName(name), [`${after?.seeds ?? 0} of ${seeds}`, after && el("small", null, `to step ${after.step}`)],
      cell(before?.score, formatScore), el("b", null, cell(after?.score, formatScore)),
      cell(before?.tokens, tokens), cell(after?.tokens, tokens),
    ]));
}

function differences(title, [baseline, ...others], problems) {
  const { k, comparisons } = content.comparison;
  const reach = Math.max(1e-9, ...others.flatMap((standing) => gainOf(standing).interval.map(Math.abs)));
  const cell = (found, format) => (found ? withInterval(found.mean, found.interval, format) : DASH);
  const passes = k > 1 && baseline.pass_at_k != null;
  const unit = content.scored ? "" : ", points";
  const ratio = (standing, cost) => (baseline[cost] && standing[cost] != null ? `${fixed(standing[cost] / baseline[cost])}×` : DASH);
  const widened = comparisons > 1 ? ` for all ${comparisons} comparisons of a measure at once (Bonferroni)` : "";
  return section(title, `Each arm minus ${baseline.arm}, on ${count(problems, "problem")}. Intervals are 95%${widened}.`, table(
    ["Arm", `Δ ${scoreName()}${unit}`, "Interval around no change", "Verdict", "Δ tokens", ...(passes ? [`Δ pass@${k}${unit}`] : []), "Compute", "Training time"],
    others.map((standing) => [
      armName(standing.arm),
      cell(gainOf(standing), formatGain),
      whisker(gainOf(standing), reach),
      verdictWords(gainOf(standing), content.claimed_arms.includes(standing.arm)),
      cell(standing.tokens_difference, (value) => signed(value, 1)),
      ...(passes ? [cell(standing.pass_at_k_difference, formatGain)] : []),
      ratio(standing, "flops"),
      ratio(standing, "seconds"),
    ])));
}

function whisker({ mean, interval: [low, high], verdict }, reach) {
  const at = (value) => 50 + (48 * value) / reach;
  return el("span.whisker", { "data-verdict": verdict, "aria-hidden": "true" },
    el("i", { style: `left:${at(low)}%;width:${at(high) - at(low)}%` }), el("b", { style: `left:${at(mean)}%` }));
}

/** An arm that has a claim gets its one count of seeds from that. */
function verdictWords({ verdict, over, seeds_needed: seeds, needs_more_problems: tooFewProblems }, hasClaim) {
  if (verdict !== "cannot tell") return el(verdict === "better" ? "span.badge.right" : "span.badge.wrong", null, verdict);
  if (hasClaim) return [verdict, el("small", null, "see its claim")];
  const need = seeds ? `about ${seeds} seeds${tooFewProblems ? " and more problems" : ""}` : "over 1,000 seeds";
  return [verdict, over !== "problems" && el("small", null, `a difference of this size needs ${need}`)];
}

function studyCurves() {
  const shown = new Set(content.arms), holder = el("div");
  const lines = (read) => content.arms.map((arm) => ({ label: arm.name, ...(shown.has(arm) && read(arm)) }));
  const byArm = (title, read, options) => chart(title, lines(read), { legend: false, ...options });
  const metric = (key, title = key) =>
    byArm(title, (arm) => arm.curves[key]?.generator ?? Object.values(arm.curves[key] ?? {})[0],
      { format: formatOf(key), note: rateOf(key) && `This is the share "${rateOf(key).name}", out of ${rateOf(key).of}.` });
  const problems = content.comparison ? count(content.comparison.problems, PROBLEM) : `the ${PROBLEM}s`;
  const scores = { format: formatScore, note: !content.scored && `Right responses, out of those to ${problems}.` };
  const heldOut = scoreTitle(scoreName());
  const byCompute = content.comparison?.default_view === "compute";
  const againstCompute = () => {
    if (!content.arms.every((arm) => arm.score_by_flops)) return null;
    const most = Math.max(1, ...content.arms.flatMap((arm) => arm.score_by_flops.x));
    const power = 3 * Math.floor(Math.log10(most) / 3); // uPlot draws no ticks for numbers of over 17 digits.
    const scaled = ({ score_by_flops: curve }) => ({ ...curve, x: curve.x.map((flops) => flops / 10 ** power) });
    return byArm(`${heldOut} against compute`, scaled, { ...scores, xName: `FLOPs × 1e${power}`, whole: false });
  };
  const keys = [...new Set(content.arms.flatMap((arm) => Object.keys(arm.curves)))];

  function draw() {
    fill(holder,
      el("div.charts", null,
        byCompute && againstCompute(),
        byArm(heldOut, (arm) => arm.score_by_step, scores),
        byArm(`${heldOut} against tokens spent`, (arm) => arm.score_by_sampled_tokens, { ...scores, xName: "sampled tokens" }),
        !byCompute && againstCompute(),
        byArm(`${heldOut} against length`, ({ after }) => after?.score && { x: [after.tokens.value], y: [after.score.value] },
          { ...scores, xName: "tokens per response", whole: false }),
        byArm("pass@k after training", (arm) => arm.after?.pass_at_k, { format: percent, xName: "k", note: `Problems that one of k responses solves, out of ${problems}.` }),
        MAIN_CURVES.map(([key, title]) => metric(key, title)),
        metric("seconds", "Seconds per step")),
      phaseTimes([...shown], keys.filter((key) => key.startsWith("seconds_"))),
      metricPicker(keys, metric));
  }

  const toggle = (arm) => {
    if (!shown.delete(arm)) shown.add(arm);
    draw();
  };
  draw();
  const width = content.steps_per_point;
  return section("Curves",
    `A line is the mean of the seeds, and its band runs from the lowest to the highest.${width > 1 ? ` In training, a point is the mean of ${width} steps.` : ""}`,
    el("div.arms", { role: "group", "aria-label": "Arms to draw" }, content.arms.map((arm) =>
      el("label", null, el("input", { type: "checkbox", checked: "", onchange: () => toggle(arm) }), armName(arm.name)))),
    holder);
}

function phaseTimes(arms, keys) {
  const seconds = (arm, key) => average(Object.values(arm.curves[key] ?? {}).flatMap((curve) => curve.y));
  return keys.length > 0 && section("Time per phase", "Mean seconds, over the steps that have the phase.",
    table(["Arm", ...keys.map((key) => key.slice(8)), "whole step"],
      arms.map((arm) => [armName(arm.name), ...[...keys, "seconds"].map((key) => fixed(seconds(arm, key)))])));
}
