// This view shows a held-out problem's responses before and after training, and lists the problems that changed.

/** Returns the words for each kind of change, by what the evaluations measure. */
function changeNames() {
  const { accuracy, samples } = Object.values((content.by_grader ?? content).evaluations)[0];
  const [better, worse] = accuracy == null ? ["Scored higher", "Scored lower"]
    : samples > 1 ? ["Right more often", "Right less often"] : ["Became right", "Became wrong"];
  return { better, worse, same: "Unchanged", "not compared": "Not compared" };
}

function openHeldOut(step, set = null) {
  location.hash = `held-out?${new URLSearchParams({ step, ...(set != null && { set }) })}`;
}

const replyOutcome = ({ correct, reward }) => (reward == null ? "not judged" : correct == null ? "scored" : correct ? "right" : "wrong");

function replyScore(replies) {
  const judged = replies.filter((reply) => reply.reward != null);
  if (!judged.length) return "not judged";
  if (judged.some((reply) => reply.correct == null)) return `reward ${fixed(average(judged.map((reply) => reply.reward)))}`;
  const right = judged.filter((reply) => reply.correct).length;
  return replies.length > 1 ? `${right} of ${judged.length} right` : replyOutcome(judged[0]);
}

function replyCard(reply, number) {
  return el("article.card.response", null,
    el("p.facts", null,
      reply.correct != null ? tick(reply.correct, reply.reason) : el("span.badge", null, replyOutcome(reply)),
      reply.cut_off && reply.reason !== "cut off" && el("span.badge", null, "cut off"),
      reply.extracted != null && el("span", null, "answer ", el("code", null, reply.extracted)),
      reply.reward != null && el("span", null, `reward ${figure(reply.reward)}`),
      scoreFacts(reply),
      el("span", null, count(reply.tokens, "token")),
      el("span.number", null, `#${number + 1}`)),
    el("div.text", null, marked(reply.text)));
}

function heldOutProblem(problem, place, evaluations) {
  const column = ({ step, answers }) => el("div.column", null,
    el("h3", null, step ? `After step ${step}` : "Before training", el("small", null, replyScore(answers[place].responses))),
    answers[place].responses.map(replyCard));
  return [
    el("div.card.problem", null,
      el("div.question", { tabindex: problem.question.length > 400 ? 0 : null }, marked(problem.question)),
      el("p.facts", null,
        problem.subject && el("span.badge.subject", null, problem.subject),
        problem.in_training && el("span.badge", null, "also in training"),
        problem.answer !== "" && el("span", null, "gold answer ", el("code", null, problem.answer)),
        problem.problem !== problem.question && el("span", null, problem.problem))),
    el("div.columns", null, evaluations.map(column)),
  ];
}

function heldOutNote() {
  const { problems, evaluations, all_problems: allProblems, all_evaluations: allEvaluations } = content.held_out_responses;
  const part = (shown, all, noun) => (shown < all ? `${shown.toLocaleString("en")} of the ${count(all, noun)}` : `${all > 1 ? "all" : "the"} ${count(all, noun)}`);
  const order = problems.length < allProblems ? " No more would fit, and those that changed came first." : "";
  return `This page holds the responses to ${part(problems.length, allProblems, PROBLEM)}, in ${part(evaluations.length, allEvaluations, "evaluation")}.${order}`;
}

function changeSummary(evaluation) {
  const counts = Object.entries(changeNames()).filter(([kind]) => evaluation.changes[kind] || ["better", "worse"].includes(kind));
  const chance = Object.values(content.evaluations)[0].temperature > 0 && el("small", null, "Responses are sampled, so some problems change by chance.");
  return el("p.facts.changes", null,
    el("span", null, `Of all ${count(content.held_out_responses.all_problems, "problem")}:`),
    counts.map(([kind, name]) => el("span", null, `${name.toLowerCase()} `, el("b", null, evaluation.changes[kind] ?? 0))), chance);
}

function heldOutView(number) {
  const { problems, evaluations } = content.held_out_responses;
  const [first] = evaluations;
  const later = evaluations.length > 1 ? evaluations.slice(1) : evaluations;
  const names = changeNames();
  const subjects = [...new Set(problems.flatMap((problem) => problem.subject ?? []))].sort();
  const wantedStep = Number(asked().get("step") ?? later.at(-1).step);
  const distance = ({ step }) => Math.abs(step - wantedStep);
  const chosen = {
    step: later.reduce((a, b) => (distance(b) < distance(a) ? b : a)).step,
    change: Object.hasOwn(names, asked().get("change")) ? asked().get("change") : "",
    set: subjects.includes(asked().get("set")) ? asked().get("set") : "",
    search: asked().get("search") ?? "",
  };
  let current = problems.findIndex((problem) => String(problem.number) === number);
  let listed = [];
  let missing = [
    number && current < 0 && missingNotice(`Held-out problem ${number} is not on this page, so another is shown.`),
    !evaluations.some(({ step }) => step === wantedStep) &&
      missingNotice(`The responses of step ${asked().get("step")} are not on this page, so those of step ${chosen.step} are shown.`),
  ];
  const [kinds, list, detail] = [el("div.kinds"), el("div.problems"), el("div.detail")];
  const after = () => later.find(({ step }) => step === chosen.step);
  const compared = () => [...new Set([first, after()])];
  const changeOf = (place) => after().answers[place].change;

  function matching() {
    const pattern = searchPattern();
    const texts = (place) => [problems[place].question, problems[place].problem, ...compared().flatMap(({ answers }) => answers[place].responses.map((reply) => reply.text))];
    return [...problems.keys()].filter((place) =>
      (!chosen.set || problems[place].subject === chosen.set) && (!pattern || texts(place).some((text) => holds(text, pattern))));
  }

  function choose(changes) {
    Object.assign(chosen, changes);
    filters.search = chosen.search;
    const found = matching();
    const ofKind = (kind) => found.filter((place) => changeOf(place) === kind);
    listed = chosen.change ? ofKind(chosen.change) : Object.keys(names).flatMap(ofKind);
    const options = Object.entries(names).filter(([kind]) => kind !== "not compared" || ofKind(kind).length);
    const place = placeIn(kinds);
    fill(kinds, after() !== first && choice("Change",
      [["", `All (${found.length})`], ...options.map(([kind, name]) => [kind, `${name} (${ofKind(kind).length})`])], chosen.change, (change) => choose({ change })));
    restorePlace(kinds, place);
    fill(list, listed.map((one) => el("button", { type: "button", "data-change": changeOf(one), onclick: () => open(one) },
      el("span.excerpt", null, problems[one].question.slice(0, 200) || problems[one].problem),
      el("small", null, compared().map(({ answers }) => replyScore(answers[one].responses)).join(" → ")))));
    open(listed.includes(current) ? current : listed[0]);
  }

  function open(place) {
    const problem = problems[place];
    current = place;
    remember("held-out", problem && { id: problem.number }, chosen);
    placesInView = [`evaluation ${chosen.step}`, ...(problem ? [`problem ${problem.number}`] : [])];
    [...list.children].forEach((button, at) => button.setAttribute("aria-current", listed[at] === place));
    fill(detail, missing, after() !== first && changeSummary(after()),
      problem ? heldOutProblem(problem, place, compared()) : el("p.card.empty", null, "No held-out problem on this page matches."));
    missing = null;
    exposeHits(detail);
    requestAnimationFrame(() => keepInSight(list));
  }

  const search = el("input", { type: "search", placeholder: "Search  /", "aria-label": "Search", value: chosen.search, oninput: () => choose({ search: search.value }) });
  const stepMenu = select("Evaluation", later.map(({ step }) => [step, `After step ${step}`]), chosen.step, (step) => choose({ step: Number(step) }));
  const moveProblem = (by) => listed.indexOf(current) + by in listed && open(listed[listed.indexOf(current) + by]);
  function moveStep(by) {
    const next = later[later.indexOf(after()) + by];
    if (!next) return;
    stepMenu.value = next.step;
    choose({ step: next.step });
  }
  viewKeys = { "[": () => moveStep(-1), "]": () => moveStep(1), k: () => moveProblem(-1), j: () => moveProblem(1), "/": () => search.select() };

  choose({});
  return el("div.browser", null,
    el("aside", null,
      search,
      later.length > 1 && stepMenu,
      subjects.length > 1 && select("Set", [["", "All sets"], ...subjects.map((name) => [name, name])], chosen.set, (set) => choose({ set })),
      list,
      el("p.note.sample", null, heldOutNote())),
    el("div", null, el("div.toolbar", null, kinds), detail));
}
