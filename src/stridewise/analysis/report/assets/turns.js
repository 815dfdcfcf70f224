// An episode shows as its turns, each with its credit and reward, and as the rows in which its context was rewritten.

/** Returns the policy's turns, each with its `place` in `response.turns`, its reward, and whether a row begins before it. */
function policyTurns(response) {
  const rowStarts = new Set(response.rows?.map((row) => row.turn));
  return response.turns
    .map(([start, stop, chosen], place) => ({ start, stop, chosen, place }))
    .filter(({ chosen }) => chosen)
    .map((turn, index) => ({ ...turn, number: index + 1, reward: response.turn_rewards?.[index], opensRow: rowStarts.has(turn.place - 1) }));
}

/** Returns the mean of `value(response, place)` over the policy's tokens in a span. */
function meanOver(response, start, stop, value) {
  const values = [];
  for (const [first, last, chosen] of response.turns) {
    if (!chosen) continue;
    for (let place = Math.max(first, start); place < Math.min(last, stop); place++) values.push(value(response, place));
  }
  return average(values.filter((one) => one != null));
}

const signedFigure = (value) => (value > 0 ? "+" : "") + figure(value);
const isEpisode = (response) => response.rows != null || response.turn_rewards != null || policyTurns(response).length > 1;

/** With tools, only a turn that makes a call gets a reply. The response's `errors` has the starts of replies with one. */
function speaker({ turns, errors, revealed }, place) {
  const [start, stop, chosen] = turns[place];
  if (!chosen && stop <= revealed) return el("span.speaker", null, "revealed");
  if (!content.settings.tools?.length) return el("span.speaker", null, chosen ? "policy" : content.settings.agent ? "agent" : "environment");
  if (errors?.includes(start)) return el("span.speaker.error", null, "error");
  return el("span.speaker", null, !chosen ? "result" : place + 1 < turns.length ? "call" : "policy");
}

function turnFacts(response, { start, stop, number, reward }) {
  const credit = meanOver(response, start, stop, creditAt);
  return [
    el("b", null, `turn ${number}`),
    credit != null && el("span.credit", null, `credit ${signed(credit)}`),
    reward != null && el(reward ? "span.earned" : "span.unearned", null, `reward ${signedFigure(reward)}`),
  ];
}

/** Returns the text of a repeat. Its sources are spans of the prompt's tokens followed by the response's. */
function repeatedText({ sources }, response) {
  const prompt = response.promptTokens;
  const inResponse = (place) => Math.max(0, place - prompt.length);
  return sources.flatMap(([start, stop]) => [...prompt.slice(start, stop), ...response.tokens.slice(inResponse(start), inResponse(stop))]).join("");
}

/** Names what a repeat is made of, as in "the prompt, turns 3 to 5". A part of a turn counts as that turn. */
function repeatedParts({ sources }, response) {
  const offset = response.promptTokens.length;
  const overlaps = (from, to) => sources.some(([start, stop]) => start < to && from < stop);
  const runs = [];
  for (const { start, stop, number } of policyTurns(response)) {
    if (!overlaps(offset + start, offset + stop)) continue;
    if (runs.at(-1)?.last === number - 1) runs.at(-1).last = number;
    else runs.push({ first: number, last: number });
  }
  const turns = runs.map(({ first, last }) => (first === last ? `turn ${first}` : `turns ${first} to ${last}`));
  return [...(overlaps(0, offset) ? ["the prompt"] : []), ...turns].join(", ") || "earlier context";
}

function repeatFold(repeat, response) {
  const whole = el("div.repeated");
  return el("details.repeat", { ontoggle: () => fill(whole, repeatedText(repeat, response)) },
    el("summary", null, el("b", null, `${count(repeat.size, "token")} repeated`), ` from ${repeatedParts(repeat, response)}`), whole);
}

/** Draws all that the policy saw at the start of a row. What it had seen before is folded, and what is new is open. */
function rowOpening(response, row, paint) {
  const [start, stop] = response.turns[row.turn];
  const ownPrompt = response.rows[0].turn === 0;
  const number = response.rows.indexOf(row) + (ownPrompt ? 1 : 2);
  const parts = [];
  let place = start;
  for (const repeat of row.repeats) {
    parts.push(tokenSpans(response, place, repeat.at, false, paint), repeatFold(repeat, response));
    place = repeat.at;
  }
  parts.push(tokenSpans(response, place, stop, false, paint));
  const cause = row.turn === 0 ? "This episode has a prompt of its own" : "The policy now sees only this context";
  return el("div.row", null,
    el("p", null, el("b", null, `Row ${number}`), ` ${cause}, of ${count(row.context, "token")}.`),
    el("div.context", null, parts));
}

/** Draws the policy's tokens from `from` to `to`, and the context that ends after `from` and no later than `to`. */
function turnBlocks(response, paint, from = 0, to = Infinity) {
  const rows = new Map(response.rows?.map((row) => [row.turn, row]));
  const numbered = new Map(isEpisode(response) ? policyTurns(response).map((turn) => [turn.place, turn]) : []);
  return response.turns.map(([start, stop, chosen], place) => {
    const inside = chosen ? start < to && from < stop : (from < stop || from === 0) && stop <= to;
    if (!inside) return null;
    if (rows.has(place)) return rowOpening(response, rows.get(place), paint);
    if (!chosen) {
      return el(stop <= response.revealed ? "div.turn.revealed" : "div.turn.environment", null,
        el("p", null, speaker(response, place)), el("div", null, tokenSpans(response, start, stop, false, paint)));
    }
    const spans = tokenSpans(response, Math.max(start, from), Math.min(stop, to), true, paint);
    if (!numbered.has(place) || start < from) return spans;
    return el("div.turn", { "data-turn": `${response.number}-${numbered.get(place).number}` },
      el("p", null, speaker(response, place), turnFacts(response, numbered.get(place))), el("div", null, spans));
  });
}

function responseText(response, paint) {
  if (!response.turns.length) return el("p.note", null, "It ended before the policy's first token.");
  if (!response.tokens) return el("div.text", null, response.text);
  return inspectable(el("div.text", { role: "group", "aria-label": `The tokens of response ${response.number}` }, turnBlocks(response, paint)));
}

function turnCell(response, turn, colouring) {
  const value = meanOver(response, turn.start, turn.stop, colouring.value);
  const name = `Episode ${response.number}, turn ${turn.number}`;
  const tell = () => showTip(cell.getBoundingClientRect(),
    el("b", null, name),
    definitions([[colouring.label, signed(value, 3)], turn.reward != null && ["Reward", signedFigure(turn.reward)]]),
    response.tokens && el("p.text", null, response.tokens.slice(turn.start, Math.min(turn.stop, turn.start + 40)).join("")));
  const reveal = () => {
    const block = document.querySelector(`[data-turn="${response.number}-${turn.number}"]`);
    document.querySelector(".turn.sought")?.classList.remove("sought");
    block?.classList.add("sought");
    block?.scrollIntoView({ block: "center" });
    hideTip();
  };
  const cell = el("button", { type: "button", "aria-label": name, onmouseenter: tell, onfocus: tell, onmouseleave: hideTip, onblur: hideTip, onclick: reveal },
    turn.reward ? signedFigure(Number(turn.reward.toPrecision(2))) : null);
  tint(cell, value, colouring);
  return el(turn.opensRow ? "td.opens-row" : "td", null, cell);
}

/** Draws a group's episodes at a glance: a line for each, the best first, and in it a cell for each turn. */
function turnTable({ responses, colouring }) {
  if (!responses.some(isEpisode)) return null;
  const byReward = (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE);
  const episodes = responses.toSorted(byReward).map((response) => ({ response, turns: policyTurns(response) }));
  const longest = Math.max(...episodes.map(({ turns }) => turns.length));
  const total = (response) => (response.reward == null ? el("span.badge", null, "not judged")
    : isJudged(response) ? tick(response.correct, figure(response.reward)) : el("span.badge", null, figure(response.reward)));
  const notes = [
    "A cell's colour is the mean over its turn's tokens.",
    responses.some((response) => response.turn_rewards) ? "Its number is the reward that was paid for the turn." : "These episodes were rewarded only as a whole.",
    responses.some((response) => response.rows) && "A bar marks a new row, where the context was rewritten.",
  ];
  return el("div.card.glance", null,
    el("div.turn-table", null, el("table", null,
      el("thead", null, el("tr", null, ["Episode", "Reward"].map((heading) => el("th", { scope: "col" }, heading)),
        Array.from({ length: longest }, (_, index) => el("th", { scope: "col" }, index ? index + 1 : "Turn 1")))),
      el("tbody", null, episodes.map(({ response, turns }) => el("tr", null,
        el("th", { scope: "row" }, `#${response.number}`), el("td", null, total(response)), turns.map((turn) => turnCell(response, turn, colouring))))))),
    el("p.note", null, notes.filter(Boolean).join(" ")));
}
