// uPlot draws the line charts. A line is {label, x, y}, and may have `low` and `high` for a band.
// A rate's line also says what it is out `of`. With `counted`, its `totals` are exact.

const NARROWEST_SHARES = 0.05; // A percent axis spans at least this much, so that noise does not look like change.
const HUES = 7;
const DASHES = [[], [7, 4], [2, 3]];
const WHOLE_STEPS = Array.from({ length: 14 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
/** Each plot on the page has its `card`, and what is `drawn` in it. */
const plots = new Map();

const cssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** Lines past the palette's end are distinguished by their dashes. */
const look = (place) => ({ colour: `--hue-${place % HUES}`, dash: Math.floor(place / HUES) % DASHES.length });

const swatch = ({ colour, dash }) =>
  el("span.swatch", { style: `border-color:var(${colour});border-top-style:${["solid", "dashed", "dotted"][dash ?? 0]}` });

const isSmoothed = (line) => Boolean(line.smooth) && line.x.length >= 30;
const hasDots = (line) => line.x.length < 18;

/** Fits a percent axis to its data, with a margin that does not pass 0 or 100%. */
function shareRange(_, low, high) {
  if (low == null) return [0, 1];
  const [floor, ceiling] = [Math.min(0, low), Math.max(1, high)];
  const span = Math.min(ceiling - floor, Math.max(NARROWEST_SHARES, 1.2 * (high - low)));
  const start = Math.max(floor, Math.min(ceiling - span, (low + high - span) / 2));
  return [start, start + span];
}

function movingAverage(values) {
  const reach = Math.round(values.length / 25);
  return values.map((_, at) => average(values.slice(Math.max(0, at - reach), at + reach + 1)));
}

/** Returns uPlot's tables, series and bands for the lines, and the column that holds each line's own values. */
function layOut(lines) {
  const tables = [], series = [{}], bands = [], columns = [];
  for (const [place, line] of lines.entries()) {
    const under = 2 * (lines.length === 2 && place === 0 && String(line.y) === String(lines[1].y)); // It would be hidden.
    const colour = (alpha = "") => () => cssColour(line.colour) + alpha;
    const add = (y, style) => {
      tables.push([line.x, y]);
      return series.push({ spanGaps: true, points: { show: false }, ...style }) - 1;
    };
    const bold = { stroke: colour(), width: 2 + 2 * under, dash: DASHES[line.dash ?? 0].map((part) => part * devicePixelRatio) };
    if (line.low) {
      const edge = { stroke: colour("00"), width: 0 };
      bands.push({ series: [add(line.high, edge), add(line.low, edge)], fill: colour("22") });
    }
    if (isSmoothed(line)) {
      columns.push(add(line.y, { stroke: colour("55"), width: 1 }));
      add(movingAverage(line.y), bold);
    } else {
      const points = { show: hasDots(line), size: (line.x.length === 1 ? 11 : 6) + 3 * under, fill: colour(), stroke: colour() };
      columns.push(add(line.y, { ...bold, points }));
    }
  }
  return { data: uPlot.join(tables), series, bands, columns };
}

/** The options are the `format` of y, the `xName`, `whole` if x counts things, a `yRange`, no `legend`, `named` for a legend
 * even of one line, a `note`, and `onPick(x)`. */
function chart(title, given, { format = figure, xName = "step", whole = true, yRange, legend = true, named = false, note = outOf(given), onPick } = {}) {
  const lines = given.map((line, place) => ({ ...look(place), ...line })).filter((line) => line.x?.length);
  if (!lines.length) return null;
  const { data, series, bands, columns } = layOut(lines);
  const summary = lines.map((line) => `${line.label}: ${format(line.y[0])} to ${format(line.y.at(-1))}`).join("; ");
  const holder = el("div.plot", { role: "img", "aria-label": `${title}. ${summary}` });

  function tell(plot) {
    const at = plot.cursor.idx;
    if (at == null) return hideTip();
    const rows = lines.map((line, place) => {
      const [column, value] = [columns[place], data[columns[place]][at]];
      const band = line.low && el("small", null, interval([data[column - 1][at], data[column - 2][at]], format));
      const total = line.counted && line.totals[line.x.indexOf(data[0][at])];
      const counted = Boolean(total) && el("small", null, `${figure(Math.round(10 * value * total) / 10)} of ${figure(total)}`);
      return value != null && [[swatch(line), line.label], [format(value), band, counted]];
    });
    const box = plot.over.getBoundingClientRect();
    showTip({ left: box.left + plot.cursor.left, top: box.top, bottom: holder.parentElement.getBoundingClientRect().bottom - 8 },
      el("b", null, `${xName} ${data[0][at].toLocaleString("en", { maximumFractionDigits: 1 })}`), definitions(rows));
  }

  const axis = {
    stroke: () => cssColour("--muted"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: () => cssColour("--grid"), width: 1 },
    ticks: { show: false },
  };
  const tick = format === percent ? (value) => `${figure(100 * value)}%` : figure;
  const padded = (_, low, high) => {
    const margin = (high - low) * (whole ? 0.015 : 0.08) || 1;
    return [low - margin, high + margin];
  };
  const drawn = { title, lines, xName, note, x: { ticks: [] }, y: { ticks: [] } };
  const labelled = (name, write) => (plot, values) => {
    const { min, max } = plot.scales[name];
    drawn[name] = { min, max, ticks: values.map((value) => [value, write(value)]) };
    return values.map(write);
  };
  const plot = new uPlot({
    width: 300, height: 190, series, bands,
    padding: [10, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, setScale: false } },
    scales: { x: { time: false, range: padded }, y: format === percent || yRange ? { range: yRange ?? shareRange } : {} },
    axes: [
      { ...axis, size: 26, values: labelled("x", figure), ...(whole && { incrs: WHOLE_STEPS }) },
      { ...axis, size: 52, space: 28, values: labelled("y", tick) },
    ],
    hooks: { setCursor: [tell], draw: [({ scales }) => Object.assign(holder.dataset, { bottom: scales.y.min, top: scales.y.max })] },
  }, data, holder);

  const resizing = new ResizeObserver(() => {
    if (holder.isConnected) return plot.setSize({ width: holder.clientWidth, height: holder.clientHeight });
    resizing.disconnect(); // Leaving the page is a change of size too.
    plots.delete(plot);
    plot.destroy();
  });
  resizing.observe(holder);
  walkable(holder, data[0].length, (at) => plot.setCursor({ left: plot.valToPos(data[0][at], "x"), top: 10 }));
  const openStep = answerTaps(plot, holder, onPick);
  const key = legend && (named || lines.length > 1 || lines[0].of != null) && lines.map((line) => el("span", null, swatch(line), line.label));
  const card = el("figure.card", null, el("figcaption", null, el("b", null, title), key), holder, el("div.printed"),
    el("div.axis", null, el("span", null, note), xName, saveButtons(drawn)), openStep);
  plots.set(plot, { card, drawn });
  return card;
}

/** A click or Enter picks a step. A tap only shows its values, since nothing hovers on a touch screen, and then the returned button picks it. */
function answerTaps(plot, holder, onPick) {
  const stepAtCursor = () => plot.data[0][plot.cursor.idx];
  const pick = () => onPick && stepAtCursor() != null && onPick(stepAtCursor());
  const button = el("button.open-step", { type: "button", hidden: "", onclick: () => onPick(Number(button.value)) }, "Read step");
  let touched = false;
  plot.over.addEventListener("pointerdown", (event) => (touched = event.pointerType !== "mouse"));
  plot.over.addEventListener("click", (event) => {
    if (!touched) return pick();
    button.hidden = !onPick; // It is shown first, so that the tooltip stands clear of it.
    plot.setCursor({ left: event.clientX - plot.over.getBoundingClientRect().left, top: 10 });
    button.value = stepAtCursor();
    fill(button, `Read step ${stepAtCursor()}`);
  });
  holder.addEventListener("keydown", (event) => event.key === "Enter" && pick());
  holder.classList.toggle("pickable", Boolean(onPick));
  return button;
}

function repaintPlots() {
  for (const plot of plots.keys()) plot.redraw(false);
}
