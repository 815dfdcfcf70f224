// This file lists the page's views, routes the URL to one of them, and binds the keys.

let viewKeys = {};

function runViews() {
  const browsing = (name, title, view) =>
    content.sample.groups.some(view.accepts) && { name, title, draw: (group) => browser(name, view, group) };
  return [
    { name: "overview", title: "Overview", draw: overview },
    browsing("rollouts", "Rollouts", rolloutsView),
    content.held_out_responses && { name: "held-out", title: content.held_out ? "Held-out" : "Evaluations", draw: heldOutView },
    content.patterns.length > 0 && { name: "patterns", title: "N-grams", draw: patternsView },
    browsing("segments", "Segments", segmentsView),
    browsing("guide", "Guide", guideView),
    browsing("critiques", "Critiques", critiquesView),
    { name: "settings", title: "Settings", draw: settingsView },
  ].filter(Boolean);
}

function runSubtitle() {
  const { job, settings } = content;
  const done = content.step >= settings.steps ? count(content.step, "step") : `unfinished: step ${content.step} of ${settings.steps}`;
  const model = settings.model.split("/").slice(-2).join("/");
  const sampled = content.sampled_tokens > 0 && `${figure(content.sampled_tokens)} tokens sampled`;
  const { method = job, credit = "grpo" } = settings;
  return [[method, "grpo"].includes(credit) ? method : `${method} with ${credit} credit`, model, done, duration(content.seconds), sampled].filter(Boolean).join(" · ");
}

function studySubtitle() {
  const { arms, seeds } = content;
  return `A study of ${count(arms.length, "arm")} by ${arms.some((arm) => arm.seeds < seeds) ? "up to " : ""}${count(seeds, "seed")}`;
}

const pageKind = {
  run: { views: runViews, subtitle: runSubtitle },
  study: { views: () => [{ name: "overview", title: "Overview", draw: studyOverview }], subtitle: studySubtitle },
  audit: { views: auditViews, subtitle: auditSubtitle },
}[content.kind];
const views = pageKind.views();
const [main, nav, keysDialog, themeButton] = ["main", "nav", "#keys", "#theme"].map((name) => document.querySelector(name));

function route() {
  const [name, group] = location.hash.slice(1).split("?")[0].split("/");
  const view = views.find((other) => other.name === name) ?? views[0];
  for (const tab of nav.children) tab.setAttribute("aria-current", tab.hash === `#${view.name}` && "page");
  viewKeys = {};
  placesInView = [];
  hideTip();
  fill(main, name && view.name !== name ? missingNotice(`This page has no view "${name}", so its overview is shown.`) : null, view.draw(group));
  main.dataset.view = view.name;
  scrollTo(0, 0);
  main.querySelector(".found")?.scrollIntoView({ block: "nearest" });
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  themeButton.textContent = dark ? "Light" : "Dark";
  repaintPlots();
}

const switchTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function press(event) {
  if (event.key === "Escape") return hideTip();
  if (event.key === "Enter" && event.target.type === "search") return main.focus({ preventScroll: true });
  const typing = event.target.matches("input[type=search], select");
  const chord = event.metaKey || (event.ctrlKey && !event.altKey); // Ctrl with Alt is AltGr, which types brackets
  if (typing || chord || keysDialog.open) return;
  const view = /^[1-9]$/.test(event.key) && !event.altKey && views[event.key - 1];
  const action = view ? () => (location.hash = view.name) : { t: switchTheme, "?": () => keysDialog.showModal(), ...viewKeys }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

document.getElementById("subtitle").textContent = pageKind.subtitle();
fill(nav, views.length > 1 && views.map(({ name, title }) => link(name, null, title)));
document.getElementById("show-keys").addEventListener("click", () => keysDialog.showModal());
themeButton.addEventListener("click", switchTheme);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
addEventListener("keydown", press);
addEventListener("hashchange", route);
setTheme(prefersDark.matches);
route();
