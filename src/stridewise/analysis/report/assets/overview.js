// A run's overview puts the warnings and the curves around its verdict. The settings view is here too.

function overview() {
  const { sample } = content;
  return [verdict(diagnosticList(content.diagnostics, content.step)), heldOutSets(), feedbackSummary(), curves(), anyMetric(),
    sample.groups.length > 0 && section("Rollouts", content.sample_note),
    content.held_out_responses && section(scoreTitle("responses"), heldOutNote())];
}

function feedbackSummary() {
  if (!content.feedback) return null;
  const { failures, branched, corrected, verifier } = content.feedback;
  const period = ({ accuracy, steps: [first, last], solutions }) =>
    `${percent(accuracy)} on the ${count(solutions, "solution")} of ${first === last ? `step ${first}` : `steps ${first} to ${last}`}`;
  const change = { better: "The verifier got better.", worse: "The verifier got worse.", "cannot tell": "This run cannot tell whether the verifier got better or worse." };
  const unbranched = failures - branched.length;
  return section("Language feedback", null, el("div.card.feedback", null,
    el("p", null, el("b", null, change[verifier?.verdict ?? "cannot tell"]), " ", verifier
      ? `Its accuracy went from ${period(verifier.early)} to ${period(verifier.late)} (95% interval of the change: `
        + `${interval(verifier.interval, (value) => signed(100 * value, 1))} points). Right and wrong solutions count equally. `
        + "The policy's solutions changed too; stridewise verify scores a verifier on fixed ones."
      : "That takes early and late steps that each have right and wrong solutions."),
    failures > 0 && el("p", null,
      el("b", null, `Redirection corrected ${corrected} of the ${count(branched.length, "failure")} that it took up.`),
      unbranched > 0 && ` ${count(unbranched, "other failure")} got no branch.`)));
}

function diagnosticList(diagnostics, steps) {
  if (!diagnostics.length) {
    const watched = content.job !== "sft" && steps > 0;
    return watched && el("p.card.calm", null, el("b", null, "No warnings. "),
      "There is no sign of a gamed reward, a collapse or a policy that does not move, and the other checks are within bounds.");
  }
  const reveal = (metric) => {
    const menu = document.querySelector("select[aria-label=Metric]");
    menu.value = metric;
    menu.dispatchEvent(new Event("change"));
    menu.focus();
    menu.scrollIntoView();
  };
  const drawn = (metric) => (content.arms ?? [content]).some(({ curves }) => Object.hasOwn(curves, metric));
  const open = matchMedia("(min-width: 861px)").matches ? "" : null; // A narrow window has room only for the titles.
  return el("ul.diagnostics", { "aria-label": "Warnings" }, diagnostics.map(({ title, finding, advice, metric }) =>
    el("li.card", null, el("details", { open }, el("summary", null, title), `${finding} ${advice} `,
      drawn(metric) && el("button.plain", { type: "button", onclick: () => reveal(metric) }, "See the curve")))));
}

function settingsView() {
  const listed = (values) => el("div.card.settings", null, definitions(Object.entries(values).map(
    ([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)])));
  return [section("Settings", null, listed(content.settings)), section("Versions", null, listed(content.versions))];
}
