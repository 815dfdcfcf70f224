// This view shows SHAPE's and MRT's segments, with the potential along each response.

/** Returns the potential before each segment and after the last, where it is the outcome. */
const potentialsOf = (response) =>
  [...response.potentials, response.correct == null ? Math.max(0, Math.min(1, response.reward ?? 0)) : +response.correct];

const lengthOf = (response) => response.turns.at(-1)?.[1] ?? 0;
const isSegmented = (response) => response.cuts?.length > 0 && response.potentials != null;

function potentialChart(responses) {
  const lines = responses.filter(isSegmented).map((response) => ({
    label: `#${response.number}`,
    x: [...response.cuts, lengthOf(response)],
    y: potentialsOf(response),
    colour: response.correct ? "--hue-0" : "--hue-1",
    dash: response.correct ? 0 : 1,
  }));
  return chart("Potential: the chance of a right answer, were one forced here. Dashed lines end wrong.", lines,
    { xName: "token", yRange: [-0.04, 1.04], legend: false });
}

function segmentRows(response, paint) {
  const potentials = potentialsOf(response), edges = [...response.cuts, lengthOf(response)];
  const rows = response.cuts.map((start, k) => {
    const stop = edges[k + 1], [from, to] = potentials.slice(k, k + 2);
    const credit = meanOver(response, start, stop, creditAt);
    const text = response.tokens ? turnBlocks(response, paint, start, stop) : count(stop - start, "token");
    return el("div.segment", null,
      el("div.progress", null,
        el("span", null, `${fixed(from)} → ${fixed(to)}`),
        el("span.gauge", { "aria-hidden": "true" },
          el("i", { style: `width:${100 * Math.min(from, to)}%` }),
          el(to > from ? "i.up" : "i.down", { style: `width:${100 * Math.abs(to - from)}%` })),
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
