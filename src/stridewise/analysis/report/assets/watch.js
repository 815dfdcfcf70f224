// Under `report --watch` the page asks whether there is a newer edition, and loads it with the reader's place kept.

const POLL_MILLISECONDS = 1000;
const QUIET_MILLISECONDS = 2000; // The page does not change while the reader is busy with it.
const LANDMARKS = "main :is(h2, figcaption > b, .number)";

/** New warnings and charts may move what is being read, so the scroll is measured from the first landmark in sight. */
function savePlace() {
  const landmark = [...document.querySelectorAll(LANDMARKS)].find((node) => node.getBoundingClientRect().top >= 0);
  sessionStorage.setItem("place", JSON.stringify({
    ...placeIn(main),
    top: scrollY,
    landmark: scrollY > 0 && landmark && { text: landmark.textContent, top: landmark.getBoundingClientRect().top },
    unticked: [...main.querySelectorAll("[type=checkbox]:not(:checked)")].map((box) => box.parentElement.textContent),
    dark: document.documentElement.dataset.theme === "dark",
  }));
}

function returnToPlace() {
  const place = JSON.parse(sessionStorage.getItem("place"));
  if (!place) return;
  sessionStorage.removeItem("place");
  setTheme(place.dark);
  for (const box of main.querySelectorAll("[type=checkbox]")) if (place.unticked.includes(box.parentElement.textContent)) box.click();
  restorePlace(main, place);
  // A fold fills itself only after it has opened, and so changes the page's height.
  setTimeout(() => {
    const landmark = [...document.querySelectorAll(LANDMARKS)].find((node) => node.textContent === place.landmark?.text);
    scrollTo(0, landmark ? scrollY + landmark.getBoundingClientRect().top - place.landmark.top : place.top);
  });
}

function watch(version) {
  const state = el("span.badge.watching", { role: "status" }, "watching");
  document.querySelector(".tools").prepend(state);
  history.scrollRestoration = "manual";
  let lastTouched = -Infinity;
  for (const kind of ["keydown", "pointerdown", "pointermove", "wheel", "touchmove"]) {
    addEventListener(kind, () => (lastTouched = performance.now()), { passive: true });
  }
  const isBusy = () => performance.now() - lastTouched < QUIET_MILLISECONDS || !getSelection().isCollapsed || keysDialog.open;

  async function poll() {
    const status = await fetch("status").then((response) => response.json()).catch(() => null);
    if (!status) return fill(state, "no longer watching");
    if (status.version === version) return fill(state, "watching");
    // A large run's next sample may lack what is being read. The page then waits until the reader moves on.
    if (!placesInView.every((place) => status.places.includes(place))) return fill(state, "newer steps in the overview");
    if (isBusy()) return;
    savePlace();
    location.reload();
  }

  const pollAgain = () => setTimeout(() => (document.hidden ? pollAgain() : poll().then(pollAgain)), POLL_MILLISECONDS);
  returnToPlace();
  pollAgain();
}

if (document.body.dataset.version) watch(document.body.dataset.version);
