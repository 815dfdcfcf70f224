// This view shows SHAPE's and MRT's segments, with the potential along each response.

/** Returns the potential before each segment and after the last, where it is the outcome. */
function potentialsOf({ potentials, last_potential: last, correct, reward }) {
  return [...potentials, last ?? (correct == null ? Math.max(0, Math.min(1, reward ?? 0)) : +correct)];
}

/** Returns the range from 0 to 1, widened to hold potentials that are mean rewards. */
function potentialRange(responses) {
  const potentials = responses.filter(isSegmented).flatMap(potentialsOf);
  return [Math.min(0, ...potentials), Math.max(1, ...potentials)];
}

const lengthOf = (response) => response.turns.at(-1)?.[1] ?? 0;
const isSegmented = (response) => response.cuts?.length > 0 && response.potentials != null;

function potentialChart(responses) {
  const endsWell = (response) => (isJudged(response) ? response.correct : response.grpo > 0);
  const lines = responses.filter(isSegmented).map((response) => ({
    label: `#${response.number}`,
    x: [...response.cuts, lengthOf(response)].map((place) => storedNumber(response, place) - 1),
    y: potentialsOf(response),
    colour: endsWell(response) ? "--hue-0" : "--hue-1",
    dash: endsWell(response) ? 0 : 1,
  }));
  const [low, high] = potentialRange(responses);
  const margin = 0.04 * (high - low);
  const meaning = responses.some((response) => response.last_potential != null)
    ? "the mean reward of continuations from here" : "the chance of a right answer, were one forced here";
  return chart(`Potential: ${meaning}. Dashed lines end ${responses.some(isJudged) ? "wrong" : "no better than the mean"}.`, lines,
    { xName: "token", yRange: [low - margin, high + margin], legend: false });
}

function segmentRows(response, paint) {
  const [low, high] = potentialRange(paint.responses);
  const width = (length) => `width:${(100 * length) / (high - low)}%`;
  const potentials = potentialsOf(response), edges = [...response.cuts, lengthOf(response)];
  const rows = response.cuts.map((start, k) => {
    const stop = edges[k + 1], [from, to] = potentials.slice(k, k + 2);
    const credit = meanOver(response, start, stop, creditAt);
    const text = response.tokens ? turnBlocks(response, paint, start, stop) : count(stop - start, "token");
    return el("div.segment", null,
      el("div.progress", null,
        el("span", null, `${fixed(from)} → ${fixed(to)}`),
        el("span.gauge", { "aria-hidden": "true" },
          el("i", { style: width(Math.min(from, to) - low) }),
          el(to > from ? "i.up" : "i.down", { style: width(Math.abs(to - from)) })),
        el("small", null, `credit ${signed(credit)}`)),
      el("div.text", null, text));
  });
  return inspectable(el("div.segments", { role: "group", "aria-label": `The segments of response ${response.number}` }, rows));
}

const segmentsView = {
  accepts: (group) => group.responses.some(isSegmented),
  draw: (group, paint) => [
    potentialChart(paint.responses),
    turnTable(paint),
    sideBySide(paint.responses, (response) => responseCard(response, paint, isSegmented(response) ? segmentRows(response, paint) : undefined)),
  ],
};
