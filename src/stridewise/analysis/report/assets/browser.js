// The rollout browser puts search and the lists of steps and problems around the group that a view draws.
// A view has `accepts(group)` and `draw(group, paint)`. It may have its own `colourings` and first `colouring`,
// `prefers(group)` for the group to open, `bundle(group)`: all the groups that it draws with that one,
// `ownPrompts(group)` if it shows those, and a `stepName` in the singular and the plural.

const filters = { search: "", outcome: "all", ngram: null };
let lastGroup = null;

const searchPattern = () => filters.search && new RegExp(filters.search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "gi");
const holds = (text, pattern) => text.search(pattern) >= 0;
const isMixed = (group) => group.responses.some((response) => response.grpo !== 0);

/** Marks what the search finds in a text. */
function marked(text) {
  const pattern = searchPattern();
  return pattern ? text.split(new RegExp(`(${pattern.source})`, "i")).map((part, place) => (place % 2 ? el("mark", null, part) : part)) : text;
}

function hasOutcome(response, group, outcome) {
  if (outcome === "all" || outcome === "mixed") return outcome === "all" || isMixed(group);
  if (response.isCritique && ["right", "wrong"].includes(outcome)) return outcome === solutionOutcome(response);
  return outcomeOf(response) === outcome || reasonOf(response) === outcome || (outcome === "cut off" && response.cut_off);
}

function passing(group) {
  const pattern = searchPattern();
  const whole = !pattern || holds(group.question, pattern) || holds(group.problem, pattern);
  return group.responses.filter((response) =>
    hasOutcome(response, group, filters.outcome)
    && (filters.ngram == null || response.ngrams.some(([number]) => number === filters.ngram))
    && (whole || [textOf(response), response.review?.steps.join(""), response.review?.critique].some((text) => holds(text ?? "", pattern))));
}

/** Returns the tokens that the search or the chosen n-gram covers. */
function foundTokens(response) {
  const found = new Set(), pattern = searchPattern();
  for (const [number, start] of response.ngrams) {
    if (number === filters.ngram) content.patterns[number].tokens.forEach((_, offset) => found.add(start + offset));
  }
  let place = 0, end = response.tokens[0].length;
  for (const match of pattern ? textOf(response).matchAll(pattern) : []) {
    while (end <= match.index) end += response.tokens[++place].length;
    found.add(place);
    while (end < match.index + match[0].length) {
      end += response.tokens[++place].length;
      found.add(place);
    }
  }
  return found;
}

function outcomeOptions(groups) {
  const responses = groups.flatMap((group) => group.responses);
  const outcomes = new Set(responses.flatMap((r) => [outcomeOf(r), r.isCritique ? solutionOutcome(r) : [], reasonOf(r) ?? [], r.cut_off ? "cut off" : []].flat()));
  return [["all", "All outcomes"], ["mixed", "Groups whose rewards differ"], ...[...outcomes].sort().map((name) => [name, `Only: ${name}`])];
}

function whyMissing(id) {
  if (content.sample.groups.some((group) => group.id === id)) return `Group ${id} has nothing for this view, so another is shown.`;
  const step = id.match(/^(\d+)-\d+$/)?.[1];
  return [`Group ${id} is not on this page, so another is shown. `, step && ["If it exists, ", el("code", null, `report --step ${step}`), " takes its rollouts."]];
}

function browser(name, view, groupId) {
  const groups = content.sample.groups.filter(view.accepts);
  const [unit, units] = view.stepName ?? ["step", "steps"];
  const Unit = unit[0].toUpperCase() + unit.slice(1);
  const bundle = view.bundle ?? ((group) => [group]);
  const leading = groups.filter((group) => bundle(group)[0] === group);
  const named = groups.find((group) => group.id === groupId) ?? (groups.includes(lastGroup) ? lastGroup : null);
  const present = {
    guide: groups.some(guideView.accepts),
    entropy: groups.some((group) => group.responses.some((response) => response.entropy != null)),
    teacher: groups.some((group) => group.responses.some((response) => response.teacher_logprobs != null)),
  };
  view.colourings ??= COLOURINGS;
  const colourings = Object.entries(view.colourings).filter(([key]) => present[key] ?? true);
  let current = named ? bundle(named)[0] : opening(leading), listed = [], steps = [];
  let missing = groupId && named?.id !== groupId && missingNotice(whyMissing(groupId));
  view.colouring ??= "credit";
  const choices = asked(), outcomes = outcomeOptions(content.sample.groups);
  if (colourings.some(([value]) => value === choices.get("colour"))) {
    view.colouring = choices.get("colour");
    filters.search = choices.get("search") ?? "";
    filters.outcome = outcomes.find(([value]) => value === choices.get("outcome"))?.[0] ?? "all";
    filters.ngram = [...content.patterns.keys()].find((number) => String(number) === choices.get("ngram")) ?? null;
  }
  if (groupId && named && !bundle(named).some((group) => passing(group).length)) Object.assign(filters, { search: "", outcome: "all", ngram: null });

  const search = el("input", { type: "search", placeholder: `Search all ${units}  /`, "aria-label": "Search", value: filters.search,
    oninput: () => filter({ search: search.value }) });
  const slider = el("input", { type: "range", min: 0, "aria-label": Unit, oninput: () => openStep(+slider.value) });
  const [stepName, status, chip] = [el("b"), el("p.note", { role: "status" }), el("div")];
  const [problems, key, detail] = [el("div.problems"), el("div"), el("div.detail")];
  const arrow = (label, sign, by) => el("button", { type: "button", "aria-label": label, onclick: () => moveStep(by) }, sign);
  const switcher = choice("Colour", colourings.map(([value, { label }]) => [value, label]), view.colouring, colour);

  /** Returns the group to open: the first one that the view prefers, in the latest step that has one. */
  function opening(among) {
    const mixed = (first) => bundle(first).some(isMixed);
    const preferred = among.filter((group) => view.prefers?.(group));
    const best = [preferred.filter(mixed), preferred, among.filter(mixed), among].find((found) => found.length);
    return best.find((group) => group.step === best.at(-1).step);
  }

  function filter(changes) {
    Object.assign(filters, changes);
    listed = leading.filter((first) => bundle(first).some((group) => passing(group).length));
    steps = [...new Set(listed.map((group) => group.step))];
    slider.max = Math.max(0, steps.length - 1);
    fill(status, `${count(listed.length, "problem")} in ${count(steps.length, unit, units)}`);
    fill(chip, filters.ngram != null && el("button.chip", { type: "button", "aria-label": "Drop the n-gram filter", onclick: () => filter({ ngram: null }) },
      "with ", el("code", null, visible(content.patterns[filters.ngram].text)), " ✕"));
    const distance = (group) => Math.abs(group.step - current.step);
    open(listed.includes(current) ? current : listed.reduce((a, b) => (distance(b) < distance(a) ? b : a), listed[0]));
  }

  function open(group) {
    hideTip();
    if (!group) {
      for (const node of [stepName, problems, key]) fill(node);
      return fill(detail, missing, el("p.card.empty", null, "No response on this page matches. Change the search or the outcome."));
    }
    current = lastGroup = group;
    const phase = content.phases[group.step] ?? "generator", hadFocus = problems.contains(document.activeElement);
    slider.value = steps.indexOf(group.step);
    slider.setAttribute("aria-valuetext", `${unit} ${group.step}`);
    fill(stepName, `${Unit} ${group.step}`, phase !== "generator" && el("small", null, phase));
    fill(problems, listed.filter((other) => other.step === group.step).map((other) =>
      el("button", { type: "button", "aria-current": other === group, onclick: () => open(other) },
        el("span.excerpt", null, other.question.slice(0, 200)), outcomeDots(bundle(other).flatMap((g) => g.responses)), replayBadge(other))));
    if (hadFocus) problems.querySelector("[aria-current=true]").focus();
    requestAnimationFrame(() => keepInSight(problems));
    draw();
    if (scrollY > detail.offsetTop) scrollTo(0, 0);
  }

  function draw() {
    remember(name, current, { colour: view.colouring, ...filters, outcome: filters.outcome === "all" ? null : filters.outcome });
    const colouring = scaled(view.colourings, view.colouring, bundle(current).flatMap((group) => group.responses));
    fill(key, current.prompt != null && colourKey(colouring));
    placesInView = [`group ${current.id}`];
    fill(detail, missing, problemCard(current, !view.ownPrompts?.(current)), view.draw(current, { colouring, found: foundTokens, responses: passing(current) }));
    missing = null;
    exposeHits(detail);
  }

  function colour(colouring) {
    view.colouring = colouring;
    for (const input of switcher.querySelectorAll("input")) input.checked = input.value === colouring;
    if (!listed.length) return;
    const place = placeIn(detail);
    draw();
    restorePlace(detail, place);
  }

  const openStep = (place) => place in steps && open(opening(listed.filter((group) => group.step === steps[place])));
  const moveStep = (by) => openStep(steps.indexOf(current.step) + by);
  const moveProblem = (by) => listed.indexOf(current) + by in listed && open(listed[listed.indexOf(current) + by]);
  const nextColouring = () => colourings[(colourings.findIndex(([value]) => value === view.colouring) + 1) % colourings.length][0];
  viewKeys = {
    "[": () => moveStep(-1),
    "]": () => moveStep(1),
    k: () => moveProblem(-1),
    j: () => moveProblem(1),
    c: () => colour(nextColouring()),
    g: () => "grpo" in view.colourings && colour(view.colouring === "grpo" ? "credit" : "grpo"),
    "/": () => search.select(),
  };

  filter({});
  return el("div.browser", null,
    el("aside", null,
      search,
      select("Outcome", outcomes, filters.outcome, (outcome) => filter({ outcome })),
      chip,
      el("div.stepper", null, arrow(`Previous ${unit}`, "‹", -1), stepName, arrow(`Next ${unit}`, "›", 1)),
      slider, status, problems,
      el("p.note.sample", null, content.sample_note)),
    el("div", null, el("div.toolbar", null, groups.some((group) => group.prompt != null) && switcher, key), detail));
}

function outcomeDots(responses) {
  const dots = responses.slice(0, 16).map((response) => el("i", { "data-outcome": sideOf(response) }));
  return el("span.dots", null, responses.length <= 16 && dots, el("small", null, tally(responses)));
}
