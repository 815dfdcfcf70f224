// This file draws a response's tokens, coloured by one of their numbers.

/** A per-token field is a list, one number for all tokens, or absent. */
const at = (values, place) => (Array.isArray(values) ? values[place] : values) ?? null;

function creditAt(response, place) {
  const advantage = at(response.advantage, place);
  return advantage == null ? null : advantage * (at(response.weight, place) ?? 1);
}

/** Returns the teacher's log-prob of a token minus the policy's. */
function teacherOpinion(response, place) {
  const teacher = at(response.teacher_logprobs, place);
  return teacher == null ? null : teacher - at(response.student_logprobs, place);
}

const EASING = 0.75; // It is below 1, so that one large value does not wash out the rest of its group.
const CREDIT_ENDS = ["weakened", "strengthened"];
const COLOURINGS = {
  credit: { label: "This run's credit", ends: CREDIT_ENDS, value: creditAt, scaleOf: ["credit", "grpo"] },
  grpo: { label: "Plain GRPO's", ends: CREDIT_ENDS, value: (response) => response.grpo, scaleOf: ["credit", "grpo"] },
  difference: { label: "Difference", ends: ["less than GRPO", "more"], value: (r, place) => (creditAt(r, place) ?? 0) - r.grpo },
  entropy: { label: "Entropy", ends: ["sure", "unsure"], value: (r, place) => at(r.entropy, place), unsigned: true },
  teacher: { label: "Teacher's opinion", ends: ["less likely to the teacher", "likelier"], value: teacherOpinion },
  guide: { label: "Guide's push", ends: ["held back", "pushed"], value: (r, place) => -(at(r.guide_logratio, place) ?? 0) },
};

function* chosenPlaces(response) {
  for (const [start, stop, chosen] of response.turns) if (chosen) for (let place = start; place < stop; place++) yield place;
}

/** Adds the value that gets the full colour. The two credits share it, so that they can be compared. */
function scaled(colourings, name, responses) {
  let reach = 0;
  for (const other of colourings[name].scaleOf ?? [name]) {
    for (const response of responses) {
      for (const place of chosenPlaces(response)) reach = Math.max(reach, Math.abs(colourings[other].value(response, place)));
    }
  }
  return { ...colourings[name], reach: reach < 0.005 ? 0 : reach };
}

function colourKey({ ends, reach, unsigned }) {
  if (!reach) return el("div.key", null, "It is 0 for every token here.");
  return el("div.key", null,
    `${ends[0]} ${unsigned ? 0 : signed(-reach)}`,
    el(unsigned ? "span.ramp.unsigned" : "span.ramp"),
    `${unsigned ? `${fixed(reach)} nats` : signed(reach)} ${ends[1]}`);
}

/** Returns the token range of each span. A token with no text of its own holds part of the next one's character. */
function* cells(tokens, start, stop) {
  for (let first = start, place = start; place < stop; place++) {
    if (tokens[place] === "" && place + 1 < stop) continue;
    yield [first, place + 1];
    first = place + 1;
  }
}

function tint(node, value, { reach, unsigned }) {
  if (!value || !reach) return;
  node.classList.add(unsigned ? "unsure" : value > 0 ? "up" : "down");
  node.style.setProperty("--size", ((Math.abs(value) / reach) ** EASING).toFixed(3));
}

/** Returns a token's number in the stored rollout, which also counts the repeats that the page leaves out. */
function storedNumber(response, place) {
  const repeats = response.rows?.flatMap((row) => row.repeats) ?? [];
  return repeats.reduce((number, repeat) => number + (repeat.at <= place ? repeat.size : 0), place + 1);
}

const tokenOfSpan = new WeakMap();

/** `paint` has the `colouring`, and `found(response)`: the set of tokens that match a search. */
function tokenSpans(response, start, stop, chosen, paint) {
  const { colouring } = paint, found = paint.found(response), spans = [];
  const cuts = new Set(response.cuts?.slice(1));
  for (const [first, last] of cells(response.tokens, start, stop)) {
    const places = Array.from({ length: last - first }, (_, offset) => first + offset);
    const text = response.tokens.slice(first, last).join("");
    const span = el("span.token", null, text);
    if (chosen) tint(span, average(places.map((place) => colouring.value(response, place) ?? 0)), colouring);
    if (/^\s*\n/.test(text)) span.classList.add("newline");
    if (places.some((place) => found.has(place))) span.classList.add("found");
    if (places.some((place) => cuts.has(place))) span.classList.add("cut");
    if (phraseAt(response, last - 1)) span.classList.add("phrase");
    tokenOfSpan.set(span, { response, places, chosen, colouring });
    spans.push(span);
  }
  return spans;
}

const phraseAt = (response, place) => response.phrases?.find(({ start, stop }) => start <= place && place < stop);

function tellToken(span) {
  const { response, places, chosen, colouring } = tokenOfSpan.get(span), last = places.at(-1);
  const each = (read, format) => places.map((place) => format(read(place))).join(", ");
  const field = (name, values, format) => values != null && [name, each((place) => at(values, place), format)];
  const precise = (value) => signed(value, 3);
  const probability = (value) => (value == null ? DASH : Math.exp(value).toPrecision(2));
  const segment = isSegmented(response) ? response.cuts.findLastIndex((cut) => cut <= last) : -1;
  const phrase = phraseAt(response, last);
  const numbers = definitions([
    response.credits
      ? [colouring.label, each((place) => colouring.value(response, place), precise)]
      : ["credit", each((place) => creditAt(response, place), precise)],
    response.weight != null && field("advantage", response.advantage, precise),
    field("weight", response.weight, (value) => fixed(value, 3)),
    ["plain GRPO", precise(response.grpo)],
    field("entropy", response.entropy, (value) => fixed(value, 3)),
    field("probability", response.student_logprobs ?? response.logprobs, probability),
    field("teacher's probability", response.teacher_logprobs, probability),
    field("guide's push", response.guide_logratio, (logRatio) => precise(0 - logRatio)),
    segment >= 0 && [`segment ${segment + 1}`, `potential ${potentialsOf(response).slice(segment, segment + 2).map((p) => fixed(p)).join(" → ")}`],
    phrase && ["phrase of", phrase.pattern],
  ]);
  showTip(span.getBoundingClientRect(),
    el("b.text", null, span.textContent.replaceAll("\n", "↵").replaceAll(" ", "·")),
    el("small", null, places.length > 1 ? `tokens ${storedNumber(response, places[0])} to ${storedNumber(response, last)}` : `token ${storedNumber(response, last)}`),
    chosen ? numbers : el("p", null, `${last < response.revealed ? "Revealed from the worked solution" : "Context"}: the policy did not choose it.`));
}

/** Shows the numbers of a token inside `node` on hover, on a tap, and under the arrow keys. */
function inspectable(node) {
  const spans = node.querySelectorAll(".token");
  if (!spans.length) return node;
  const leave = () => node.querySelector(".cursor")?.classList.remove("cursor");
  // A tap also moves the focus, which hides the tooltip that its "mouseover" has shown.
  for (const kind of ["mouseover", "click"]) node.addEventListener(kind, ({ target }) => (tokenOfSpan.has(target) ? tellToken(target) : hideTip()));
  node.addEventListener("mouseleave", hideTip);
  node.addEventListener("blur", leave);
  walkable(node, spans.length, (place) => {
    leave();
    spans[place].classList.add("cursor");
    spans[place].scrollIntoView({ block: "nearest" });
    tellToken(spans[place]);
  });
  return node;
}
