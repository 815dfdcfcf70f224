// An audit's page ranks the credits by their agreement with the truth, and shows the two side by side in each response.

const hasTruth = (response) => response.true_starts != null;
const estimateCell = (found, format) => (found ? withInterval(found.value, found.interval, format) : DASH);
const listInWords = (names) => new Intl.ListFormat("en").format(names);

/** Says on which side of 0 an estimate's interval lies. */
const signOf = ({ interval: [low, high] }) => (low > 0 ? "better" : high < 0 ? "worse" : "cannot tell");

function auditSubtitle() {
  const { settings, credits, summary } = content;
  const model = settings.model.split("/").slice(-2).join("/");
  return [`An audit of ${count(credits.length, "credit")}`, model, summary ? count(summary.problems, "problem") : "unfinished"].join(" · ");
}

function auditHeadline() {
  const { credits, control } = content;
  if (!credits.length) return "No credit has been scored yet";
  const isAbove = (found) => found != null && signOf(found) === "better";
  const better = credits.filter((credit) => isAbove(credit.agreement) && isAbove(credit.over_control)).map((credit) => credit.name);
  if (!better.length) return `No credit is shown to agree with the truth better than ${control}`;
  return `${listInWords(better)} ${better.length > 1 ? "agree" : "agrees"} with the truth better than ${control}`;
}

function creditTable() {
  const { credits, summary } = content;
  const forecasts = credits.some((credit) => credit.forecast);
  const points = (value) => signed(value, 3);
  const bar = (found) => whisker({ mean: found.value, interval: found.interval, verdict: signOf(found) }, 1);
  const rows = credits.map((credit, number) => [
    el("a", { href: `#truth?colour=credit-${number}` }, credit.name),
    el("b", null, estimateCell(credit.agreement, fixed)),
    bar(credit.agreement),
    estimateCell(credit.over_control, signed),
    ...(forecasts ? [estimateCell(credit.forecast, points), estimateCell(credit.forecast_over_grpo, points)] : []),
  ]);
  const ceiling = ["A perfect credit", `at most ${fixed(summary.ceiling.value)}`, whisker({ mean: summary.ceiling.value, interval: summary.ceiling.interval }, 1)];
  const headings = ["Credit", "Agreement", "From −1 to 1", `Over ${content.control}`, ...(forecasts ? ["Forecast", "Over grpo's"] : [])];
  return [
    table(headings, [...rows, headings.map((_, place) => ceiling[place])]),
    el("p.note", null, "Agreement is the correlation of a credit with the true advantage of each step, inside responses. The truth is itself an ",
      `estimate: two independent ones agree at ${fixed(summary.reliability.value)} (${interval(summary.reliability.interval, fixed)}), which limits what any credit can reach.`,
      ` The control, ${content.control}, knows only the outcome and each token's entropy.`,
      forecasts && " A forecast is the change in mean reward after one small update with that credit."),
  ];
}

function auditOverview() {
  const { summary, credits } = content;
  return [
    el("section", null,
      el("h2.headline", null, auditHeadline()),
      el("p.note", null, summary
        ? `${count(summary.steps, "step")} of ${count(summary.responses, "response")} to ${count(summary.problems, "problem")}. Intervals are 95%, over problems.`
        : "The audit is still sampling, or was stopped. The same audit command again finishes it."),
      summary && credits.length > 0 && creditTable()),
    content.sample.groups.length > 0 && section("Responses", content.sample_note, link("truth", null, "See the truth beside each credit")),
  ];
}

function truthAt(response, place) {
  return hasTruth(response) ? response.true_advantages[response.true_starts.findLastIndex((start) => start <= place)] : null;
}

function auditColourings() {
  const credits = content.credits.map(({ name }, number) =>
    [`credit-${number}`, { label: name, ends: CREDIT_ENDS, value: (response, place) => creditAt(response.credits[number], place) }]);
  return { ...Object.fromEntries(credits), truth: { label: "The truth", ends: ["hurt", "helped"], value: truthAt }, entropy: COLOURINGS.entropy };
}

/** Returns a response's steps, each with its true advantage and the mean of the colouring's value. */
function auditedSteps(response, colouring) {
  return response.true_starts.map((start, number) => {
    const stop = response.true_starts[number + 1] ?? lengthOf(response);
    return { start, stop, truth: response.true_advantages[number], credit: meanOver(response, start, stop, colouring.value) };
  });
}

/** Returns how far each step's value lies from the mean of its response's steps, which is what the agreement correlates. */
function deviations(steps, key) {
  const mean = average(steps.map((step) => step[key]));
  return steps.map((step) => step[key] - mean);
}

function deviationBar(label, value, deviation, reach) {
  const width = reach > 1e-3 ? (50 * Math.abs(deviation)) / reach : 0;
  return [
    el("span.measure", null, el("small", null, label), signed(value)),
    el("span.deviation", { "aria-hidden": "true" },
      el(deviation > 0 ? "i.up" : "i.down", { style: `left:${deviation > 0 ? 50 : 50 - width}%;width:${width}%` })),
  ];
}

function drawTruth(group, paint) {
  const { colouring } = paint;
  const stepsOf = new Map(group.responses.filter(hasTruth).map((response) => [response, auditedSteps(response, colouring)]));
  const keys = colouring.value === truthAt ? ["truth"] : ["truth", "credit"];
  const reachOf = (key) => Math.max(...[...stepsOf.values()].flatMap((steps) => deviations(steps, key)).map(Math.abs));
  const reach = Object.fromEntries(keys.map((key) => [key, reachOf(key)]));
  const label = (key) => (key === "credit" && colouring.unsigned ? "entropy" : key);

  function body(response) {
    if (!hasTruth(response)) {
      const why = "It has no truth, since it is one step, or it or its continuations could not be judged.";
      return [response.reward != null && el("p.note", null, why), responseText(response, paint)];
    }
    const steps = stepsOf.get(response);
    const rows = steps.map((step, number) => el("div.segment.audited", null,
      el("div.progress", null, keys.map((key) => deviationBar(label(key), step[key], deviations(steps, key)[number], reach[key]))),
      el("div.text", null, response.tokens ? turnBlocks(response, paint, step.start, step.stop) : count(step.stop - step.start, "token"))));
    return inspectable(el("div.segments", { role: "group", "aria-label": `The steps of response ${response.number}` }, rows));
  }

  return [
    el("p.note", null, "A step's truth is how much it changed the expected reward. A bar shows how far a step lies above or below the mean of its ",
      "response, so a credit agrees with the truth where its bars point the same way."),
    turnTable(paint),
    sideBySide(paint.responses, (response) => responseCard(response, paint, body(response))),
  ];
}

function auditViews() {
  const colourings = auditColourings();
  const view = {
    colourings,
    colouring: Object.keys(colourings)[0],
    stepName: ["batch", "batches"],
    accepts: () => true,
    prefers: (group) => group.responses.some(hasTruth),
    draw: drawTruth,
  };
  return [
    { name: "overview", title: "Overview", draw: auditOverview },
    content.sample.groups.length > 0 && { name: "truth", title: "Truth and credit", draw: (group) => browser("truth", view, group) },
    { name: "settings", title: "Settings", draw: settingsView },
  ].filter(Boolean);
}
