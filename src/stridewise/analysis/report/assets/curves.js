// These are a run's charts, and the menu that draws any one metric.

const MAIN_CURVES = [
  ["reward", "Reward"],
  ["accuracy", "Accuracy in training"],
  ["grader/accuracy", "The grader's accuracy"],
  ["response_tokens", "Tokens per response"],
  ["entropy", "Entropy, nats per token"],
];
/** Each has a title and the pattern of its metrics. A line that is not a rate is named by what the pattern matches. */
const METHOD_CURVES = [
  ["KL from the teacher, nats per token", /(?<=^distill\/)kl$/],
  ["Responses whose teacher had a hint", /^distill\/hinted$/],
  ["Replayed groups", /^replay\/share$/],
  ["Age of replayed groups, in steps", /(?<=^replay\/)age$/],
  ["Repetition", /^repetition$/],
  ["Clip fraction", /^clip_fraction$/],
  ["Each reward function", /(?<=^reward\/).*/s],
  ["Accuracy by subject", /^subject\/.*\/accuracy$/s],
  ["Reward by subject", /(?<=^subject\/).*(?=\/reward$)/s],
  ["Curriculum: problems by pass rate", /^curriculum\/problems\//],
  ["Curriculum: draws by pass rate", /^curriculum\/draws\//],
  ["Training responses with a pattern", /^pattern_rate$/],
  ["Effective sample size", /^effective_sample_size$/],
  ["Importance weights", /(?<=^weight_)(min|max)$/],
  ["Patterns chosen", /^choice\//],
  ["The verifier's accuracy", /^verifier_accuracy_/],
  ["Unparsable critiques", /^unparsable$/],
  ["Failures corrected", /^critique_helped$/],
  ["Stuck problems solved", /^correction_/],
  ["Turns per episode", /^turns$/],
  ["Rows per episode", /(?<=^agent\/)rows$/],
  ["Episodes that the agent did not finish", /^agent\/(failed|unfinished)$/],
  ["Episodes that use a tool", /^tools\/used$/],
  ["Tool calls per episode", /(?<=^tools\/calls\/).*/],
  ["Tool errors per episode", /(?<=^tools\/)(?!calls|used).*/],
];

/** Returns a metric's lines: one for each phase that reports it, or only that of the phase named. */
function linesOf(key, label = key, only = null) {
  const phases = Object.entries(content.curves[key] ?? {}).filter(([phase]) => !only || phase === only), rate = rateOf(key);
  return phases.map(([phase, curve]) => ({
    label: `${rate?.name ?? label}${phases.length > 1 ? ` (${phase})` : ""}`,
    smooth: true,
    ...curve,
    ...(rate && { of: rate.of, totals: totalsOf(rate, phase, curve), counted: content.steps_per_point === 1 }),
  }));
}

/** Returns a metric at every step, whatever its phase. */
function overAllPhases(key) {
  const points = new Map(linesOf(key).flatMap(({ x, y }) => x.map((step, at) => [step, y[at]])));
  const x = [...points.keys()].sort((a, b) => a - b);
  return { x, y: x.map((step) => points.get(step)) };
}

function openNearestStep(step) {
  const { groups } = content.sample;
  location.hash = address("rollouts", groups.reduce((a, b) => (Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a)));
}

const picking = () => (content.sample.groups.length ? openNearestStep : undefined);

/** A score is called held-out only if it includes no problem that is also in training. */
const scoreTitle = (name) => (content.held_out ? `Held-out ${name}` : `Training-set ${name}`);
const PROBLEM = content.held_out ? "held-out problem" : "problem";
const gainOf = (standing) => standing.accuracy_difference ?? standing.reward_difference;

const evaluationsByStep = () => Object.entries(content.evaluations).map(([step, result]) => ({ step: +step, ...result }));

/** Draws lines over the evaluations. Each is a label and the function that reads its value from one. */
function heldOutChart(title, readers, { of, ...options }) {
  const evaluations = evaluationsByStep(), x = evaluations.map(({ step }) => step);
  const column = (read) => evaluations.map((result) => read(result) ?? null);
  const lines = readers.map(([label, read, ends]) => ({
    label, x, of, y: column(read), ...(ends && { low: column((one) => ends(one)?.[0]), high: column((one) => ends(one)?.[1]) }),
  }));
  return chart(title, lines, { format: percent, onPick: openHeldOut, ...options });
}

/** A subject with no accuracy is drawn by its mean reward, in a chart of its own. */
function subjectCharts(subjects) {
  const names = Object.keys(subjects);
  const readers = (key, chosen) => chosen.map((name) => [`${name} (${subjects[name].problems})`, (one) => one.subjects[name]?.[key]]);
  const [judged, scored] = [true, false].map((hasAccuracy) => names.filter((name) => (subjects[name].accuracy != null) === hasAccuracy));
  return names.length > 1 && [
    heldOutChart(scoreTitle("accuracy by subject"), readers("accuracy", judged), { of: "each subject's problems, whose number is in brackets" }),
    heldOutChart(scoreTitle("mean reward by subject"), readers("reward", scored), { format: figure, named: true }),
  ];
}

function heldOutCharts() {
  const evaluations = evaluationsByStep(), [first] = evaluations, { settings } = content;
  if (!first) return null;
  const of = `${count(first.problems * first.samples, "response")} to ${count(first.problems, PROBLEM)}`;
  const graded = content.by_grader?.evaluations;
  const seeksPatterns = settings["ctrl_r.guide"] || settings["ctrl_r.bonus"] || settings["ctrl_r.hint"] || settings.patterns;
  return [
    evaluations.length > 2 && (evaluations.every((result) => result.accuracy != null)
      ? heldOutChart(scoreTitle("accuracy"), [["right", (one) => one.accuracy, (one) => one.accuracy_interval]], { of })
      : heldOutChart(scoreTitle("mean reward"), [["reward", (one) => one.reward, (one) => one.reward_interval]], { format: figure })),
    evaluations.length > 2 && graded && heldOutChart(scoreTitle("accuracy by the grader"),
      [["right", ({ step }) => graded[step].accuracy, ({ step }) => graded[step].accuracy_interval]], { of }),
    !content.held_out_sets.length && subjectCharts(first.subjects ?? {}),
    Boolean(seeksPatterns) && heldOutChart("Unguided responses that use each pattern",
      Object.keys(first.pattern_use).map((name) => [name, (one) => one.pattern_use[name]]), { of }),
  ];
}

/** A revealed prefix raises the reward, so that of the groups which had none is drawn beside it. */
function rewardLines() {
  const unaided = linesOf("prefix/unaided_reward", "with no prefix", "generator");
  return [...linesOf("reward", unaided.length ? "all groups" : "reward", "generator"), ...unaided];
}

function curves() {
  const { curves: all, step, steps_per_point: width, settings } = content;
  if (!step) return section("Curves", "No step has ended yet.");
  const keys = Object.keys(all), onPick = picking();
  const main = (key) => linesOf(key, key, "generator");
  const times = keys.filter((key) => key.startsWith("seconds_")).map((key) => ({ label: key.slice(8), smooth: true, ...overAllPhases(key) }));
  const unjudged = linesOf("missing_rewards", "not judged");
  const notes = [
    step >= 30 && "A bold line over a faint one is a moving average.",
    width > 1 && `A point is the mean of ${width} steps.`,
    all.reward?.verifier && "Reward, accuracy, tokens and entropy are those of the generator's own steps.",
    all["prefix/share"] && "Training responses go on from the revealed part of a worked solution, and held-out ones get no such help.",
    all["replay/share"] && "Replayed groups count only in the step that sampled them.",
    settings["ctrl_r.guide"] && !settings.eval_every &&
      `Unguided responses come from the evaluations. To follow them step by step, set ${settings.eval_data ? "" : "eval_data and "}eval_every.`,
    onPick && "Click a step to read its responses.",
  ];
  return section("Curves", notes.filter(Boolean).join(" "), el("div.charts", null,
    heldOutCharts(),
    content.job === "sft" && chart("Loss", main("loss")),
    MAIN_CURVES.map(([key, title]) => chart(title, key === "reward" ? rewardLines() : main(key), { format: formatOf(key), onPick })),
    chart("Share of the worked solution revealed", main("prefix/share"), { format: percent, onPick }),
    chart("Lost signal", ["uniform_groups", "cut_off", "no_answer", "grader/no_answer"].flatMap(main), { format: percent, onPick }),
    unjudged.some(({ y }) => y.some(Boolean)) && chart("Responses that could not be judged", unjudged, { yRange: [0, null], onPick }),
    chart("Seconds per step", [...times, { label: "all", colour: "--muted", smooth: true, ...overAllPhases("seconds") }], { yRange: [0, null], onPick }),
    METHOD_CURVES.filter(([, pattern]) => content.job !== "sft" || !pattern.test("clip_fraction")).map(([title, pattern]) => {
      const found = keys.filter((key) => pattern.test(key));
      return chart(title, found.flatMap((key) => linesOf(key, key.match(pattern)[0])), { format: formatOf(found[0] ?? ""), named: /^(reward|subject)\//.test(found[0]), onPick });
    })));
}

let pickedMetric = "grad_norm";

function metricPicker(keys, draw) {
  if (!keys.length) return null;
  const holder = el("div.wide");
  const show = (key) => fill(holder, draw((pickedMetric = key)));
  const first = [asked().get("metric"), pickedMetric, keys[0]].find((key) => keys.includes(key));
  const pick = (metric) => {
    remember("overview", null, { metric });
    show(metric);
  };
  show(first);
  return section("Any metric", null, select("Metric", keys.toSorted().map((key) => [key, key]), first, pick), holder);
}

const anyMetric = () => metricPicker(Object.keys(content.curves),
  (key) => chart(key, linesOf(key), { format: formatOf(key), onPick: picking() }));
