// These are the page's content and the helpers of every view. Text only ever enters the page as text nodes.

const content = JSON.parse(document.getElementById("content").textContent);

/** Builds an element from "tag.class.class", its attributes and on… listeners, and its children. Empty ones are skipped. */
function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value != null) node.setAttribute(key, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const section = (title, note, ...children) =>
  el("section", null, el("h2", null, title), note ? el("p.note", null, note) : null, children);

const definitions = (pairs) =>
  el("dl", null, pairs.filter(Boolean).map(([name, value]) => [el("dt", null, name), el("dd", null, value)]));

const table = (headings, rows) =>
  el("div.scroll", { tabindex: 0 }, el("table", null,
    el("thead", null, el("tr", null, headings.map((heading) => el("th", { scope: "col" }, heading)))),
    el("tbody", null, rows.map((row) => el("tr", null, row.map((cell) => el("td", null, cell)))))));

/** Builds radio buttons that look like one switch. `options` has [value, label] pairs. */
function choice(name, options, chosen, onChoose) {
  return el("div.choice", { role: "radiogroup", "aria-label": name }, options.map(([value, label]) =>
    el("label", null,
      el("input", { type: "radio", name, value, checked: value === chosen ? "" : null, onchange: () => onChoose(value) }),
      el("span", null, label))));
}

function select(name, options, chosen, onChoose) {
  return el("select", { "aria-label": name, onchange: (event) => onChoose(event.target.value) },
    options.map(([value, label]) => el("option", { value, selected: value === chosen ? "" : null }, label)));
}

const link = (view, group, ...children) => el("a", { href: address(view, group) }, children);
const address = (view, group) => `#${view}${group ? `/${group.id}` : ""}`;

/** Returns the choices that follow the "?" of the address. */
const asked = () => new URLSearchParams(location.hash.split("?")[1]);

/** Writes a view, its group and its choices into the address, so that a reload or a copy of it shows the same. */
function remember(view, group, choices) {
  const query = new URLSearchParams(Object.entries(choices).filter(([, value]) => value != null && value !== ""));
  history.replaceState(null, "", `${address(view, group)}?${query}`);
}

// Numbers

const DASH = "–";
const minus = (text) => text.replace(/^-/, "−");
const fixed = (value, digits = 2) => (value == null ? DASH : minus(value.toFixed(digits)));
const signed = (value, digits = 2) => (value > 0 ? "+" : "") + fixed(value, digits);
const percent = (value) => (value == null ? DASH : `${fixed(100 * value, 1)}%`);
const count = (value, noun, nouns = `${noun}s`) => `${value.toLocaleString("en")} ${value === 1 ? noun : nouns}`;
const average = (values) => (values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : null);

function figure(value) {
  if (value == null) return DASH;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return minus(Number(value.toPrecision(3)).toExponential());
  return minus(value.toLocaleString("en", { maximumSignificantDigits: 4, notation: size < 1e4 ? "standard" : "compact" }));
}

function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const interval = (ends, format) => (ends ? `${format(ends[0])} to ${format(ends[1])}` : "");
const withInterval = (value, ends, format) => [format(value), ends ? el("small", null, interval(ends, format)) : null];

// The one tooltip

const tip = document.getElementById("tip");

/** Shows the tooltip below a box of the viewport, or above it where there is no room. */
function showTip(box, ...children) {
  fill(tip, children).hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const below = box.bottom + 8 + height < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, document.documentElement.clientWidth - width - 4))}px`;
  tip.style.top = `${Math.max(4, below ? box.bottom + 8 : box.top - 8 - height)}px`;
}

function hideTip() {
  tip.hidden = true;
}

addEventListener("touchmove", hideTip, { passive: true });

/** Lets the arrow keys, Home and End walk over `size` things while `node` has the focus. A "walk" event goes to one. */
function walkable(node, size, visit) {
  const walk = (wanted) => {
    const place = Math.max(0, Math.min(size - 1, wanted));
    node.dataset.walked = place;
    visit(place);
  };
  node.tabIndex = 0;
  node.addEventListener("keydown", (event) => {
    const place = Number(node.dataset.walked ?? -1);
    const next = { ArrowRight: place + 1, ArrowLeft: place - 1, Home: 0, End: size - 1 }[event.key];
    if (next === undefined || !size || event.altKey || event.metaKey) return;
    event.preventDefault();
    walk(next);
  });
  node.addEventListener("walk", (event) => walk(event.detail));
  node.addEventListener("blur", hideTip);
}
