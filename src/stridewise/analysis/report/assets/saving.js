// A chart is saved as SVG, with its title, legend and axes, and its numbers as CSV. The SVG is also what is printed.
// A `drawn` chart has its `title`, `lines`, `xName` and `note`, and for `x` and `y` the range and the ticks on the screen.

const SHEET = { width: 440, left: 58, right: 18, plotHeight: 210, lineHeight: 17, fontSize: 12 };
const LETTER_WIDTH = 0.58; // The mean width of a letter as a share of the font's size, rounded up.

function svgNode(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) if (value != null) node.setAttribute(key, value);
  return fill(node, children);
}

/** A saved chart has the light theme's colours, whichever theme is on the screen. */
const paperColour = (name) => getComputedStyle(document.getElementById("paper")).getPropertyValue(name).trim();

/** Breaks a text into lines that fit a width, at spaces where it has any. */
function wrapped(text, width, fontSize) {
  const letters = Math.floor(width / (LETTER_WIDTH * fontSize));
  return text.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{1,${letters}}`, "gu")) ?? [];
}

const strokeOf = ({ colour, dash }) =>
  ({ fill: "none", stroke: paperColour(colour), "stroke-width": 2, "stroke-dasharray": DASHES[dash ?? 0].join(" ") || null });

const svgText = (x, y, text, attributes = {}) => svgNode("text", { x, y, fill: paperColour("--ink"), ...attributes }, text);

/** Returns the title and the legend, and how far down they reach. */
function svgHeading({ title, lines }) {
  const { width, lineHeight, fontSize } = SHEET;
  const nodes = [];
  let y = 4;
  for (const row of wrapped(title, width - 24, 16)) nodes.push(svgText(12, (y += 20), row, { "font-size": 15, "font-weight": "bold" }));
  y += 4;
  let x = Infinity;
  for (const line of lines) {
    const length = 42 + line.label.length * LETTER_WIDTH * fontSize;
    if (x + length > width) {
      x = 12;
      y += lineHeight;
    }
    nodes.push(svgNode("path", { d: `M${x} ${y - 4}h22`, ...strokeOf(line) }));
    wrapped(line.label, width - 54, fontSize).forEach((row, number) => nodes.push(svgText(x + 28, (y += number && lineHeight), row)));
    x += length;
  }
  return { nodes, bottom: y + 18 };
}

function svgLine(line, toX, toY) {
  const points = (ys) => line.x.flatMap((x, at) => (ys[at] == null ? [] : [[toX(x), toY(ys[at])]]));
  const path = (ys, attributes) => svgNode("polyline", { points: points(ys).join(" "), ...strokeOf(line), ...attributes });
  const colour = paperColour(line.colour);
  const band = line.low && [...points(line.high), ...points(line.low).reverse()];
  return [
    band && svgNode("polygon", { points: band.join(" "), fill: colour, "fill-opacity": 0.13 }),
    isSmoothed(line)
      ? [path(line.y, { class: "values", "stroke-width": 1, "stroke-opacity": 0.35 }), path(movingAverage(line.y))]
      : path(line.y, { class: "values" }),
    hasDots(line) && points(line.y).map(([cx, cy]) => svgNode("circle", { cx, cy, r: 3, fill: colour })),
  ];
}

function chartAsSvg(drawn) {
  const { width, left, right, plotHeight, lineHeight, fontSize } = SHEET;
  const { nodes: heading, bottom: top } = svgHeading(drawn);
  const bottom = top + plotHeight;
  const scale = ({ min, max }, from, to) => (value) => Number((from + ((to - from) * (value - min)) / (max - min)).toFixed(2));
  const toX = scale(drawn.x, left, width - right);
  const toY = scale(drawn.y, bottom, top);
  const grid = (d) => svgNode("path", { d, stroke: paperColour("--line") });
  const smoothing = drawn.lines.some(isSmoothed) && "A bold line is a moving average.";
  const notes = wrapped([drawn.note, smoothing].filter(Boolean).join(" "), width - 24, fontSize);
  const height = bottom + 46 + notes.length * lineHeight;
  return svgNode("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": "Helvetica, Arial, sans-serif", "font-size": fontSize },
    svgNode("title", {}, drawn.title),
    svgNode("rect", { width, height, fill: "#fff" }),
    heading,
    drawn.x.ticks.map(([value, text]) =>
      [grid(`M${toX(value)} ${top}V${bottom}`), svgText(toX(value), bottom + 17, text, { class: "x", "text-anchor": "middle" })]),
    drawn.y.ticks.map(([value, text]) =>
      [grid(`M${left} ${toY(value)}H${width - right}`), svgText(left - 7, toY(value), text, { class: "y", dy: 4, "text-anchor": "end" })]),
    svgNode("path", { d: `M${left} ${top}V${bottom}H${width - right}`, fill: "none", stroke: paperColour("--muted") }),
    drawn.lines.map((line) => svgLine(line, toX, toY)),
    svgText((left + width - right) / 2, bottom + 36, drawn.xName, { "text-anchor": "middle" }),
    notes.map((row, number) => svgText(12, bottom + 54 + number * lineHeight, row, { fill: paperColour("--muted") })));
}

/** Quotes a heading. One that a spreadsheet would run as a formula gets an apostrophe first. */
const csvText = (text) => `"${text.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;

/** There is a record for each x, and a column for each line and each edge of its band. Shares run from 0 to 1. */
function chartAsCsv({ lines, xName }) {
  const columns = lines.flatMap(({ label, x, y, low, high }) =>
    [[label, y], [`${label} (low)`, low], [`${label} (high)`, high]]
      .filter(([, values]) => values)
      .map(([heading, values]) => ({ heading, byX: new Map(x.map((at, number) => [at, values[number]])) })));
  const xs = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const records = xs.map((x) => [x, ...columns.map(({ byX }) => byX.get(x))]);
  return [[xName, ...columns.map(({ heading }) => heading)].map(csvText), ...records].map((record) => `${record.join(",")}\n`).join("");
}

function download(title, extension, type, text) {
  const name = title.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 80) ?? "chart";
  const href = URL.createObjectURL(new Blob([text], { type }));
  el("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function saveButtons(drawn) {
  const button = (kind, type, write) => el("button.plain", {
    type: "button",
    "aria-label": `Save as ${kind}: ${drawn.title}`,
    onclick: () => download(drawn.title, kind.toLowerCase(), type, write()),
  }, kind);
  return el("span.save", null,
    button("SVG", "image/svg+xml", () => new XMLSerializer().serializeToString(chartAsSvg(drawn))),
    button("CSV", "text/csv", () => chartAsCsv(drawn)));
}

// A canvas keeps the width that it had on the screen, and so would be cropped. An SVG takes the paper's.
addEventListener("beforeprint", () => {
  for (const { drawn, card } of plots.values()) fill(card.querySelector(".printed"), chartAsSvg(drawn));
});
