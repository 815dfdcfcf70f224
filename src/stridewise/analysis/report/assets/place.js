// The reader's place is noted before part of the page is drawn again, and restored after.

const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";
const SCROLLING = "aside, .problems, .turn-table, .context, .turn > div, .question, .scroll";

/** What the open view shows, in the names that `report --watch` gives the contents of a page. */
let placesInView = [];

function placeIn(root) {
  const focused = document.activeElement;
  return {
    folds: [...root.querySelectorAll("details")].map((fold) => fold.open),
    scrolls: [...root.querySelectorAll(SCROLLING)].map((node) => [node.scrollLeft, node.scrollTop]),
    focus: [...root.querySelectorAll(FOCUSABLE)].indexOf(focused),
    walked: focused?.dataset.walked,
  };
}

function restorePlace(root, { folds, scrolls, focus, walked }) {
  root.querySelectorAll("details").forEach((fold, number) => (fold.open = folds[number] ?? fold.open));
  root.querySelectorAll(SCROLLING).forEach((node, number) => node.scrollTo(...(scrolls[number] ?? [0, 0])));
  const focused = root.querySelectorAll(FOCUSABLE)[focus];
  focused?.focus({ preventScroll: true });
  if (walked != null) focused?.dispatchEvent(new CustomEvent("walk", { detail: Number(walked) }));
}

/** Opens every fold that holds a hit of the search, and scrolls each box of text to its first hit. */
function exposeHits(root) {
  for (const fold of root.querySelectorAll("details:has(.found, mark)")) fold.open = true;
  requestAnimationFrame(() => {
    for (const box of root.querySelectorAll(SCROLLING)) {
      const hit = box.querySelector(".found, mark");
      if (hit) box.scrollTop += hit.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
    }
  });
}

/** The list scrolls sideways in a narrow window, and downwards in a wide one. The page itself stays where it is. */
function keepInSight(list) {
  const chosen = list.querySelector("[aria-current=true]")?.getBoundingClientRect();
  if (!chosen) return;
  const side = list.parentElement;
  const beyond = (start, end, [from, to]) => Math.min(0, start - from) || Math.max(0, end - to);
  const [row, column] = [list.getBoundingClientRect(), side.getBoundingClientRect()];
  list.scrollLeft += beyond(chosen.left, chosen.right, [row.left, row.right]);
  side.scrollTop += beyond(chosen.top, chosen.bottom, [column.top, column.bottom]);
}

const missingNotice = (...words) => el("p.notice.missing", { role: "alert" }, words);
