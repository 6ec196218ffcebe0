// The list of the groups that pass the filters.

const GROUPS_PER_PAGE = 100;
const ROWS_IN_SIGHT = 6;

/**
 * Mark the button of `selected` in a map from groups to buttons. Scroll `container` to it, but never the page.
 * Only that button is in the tab order, since the arrow keys lead to the others.
 */
function markSelected(buttons, selected, container, takesFocus) {
  const current = buttons.get(selected);
  const tabStop = current ?? buttons.values().next().value;
  for (const button of buttons.values()) {
    button.ariaPressed = String(button === current);
    button.tabIndex = button === tabStop ? 0 : -1;
  }
  if (!current) return;
  if (takesFocus) current.focus({ preventScroll: true });

  const { top, bottom } = current.getBoundingClientRect();
  const visible = container.getBoundingClientRect();
  const margin = parseFloat(getComputedStyle(current).scrollMarginTop); // the room for a heading that sticks to the top
  if (top - margin < visible.top) container.scrollTop += top - margin - visible.top;
  else if (bottom > visible.bottom) container.scrollTop += bottom - visible.bottom;
}

/** Return a group's mean reward, and the range of its rewards if they differ. */
function rewardSummary(group) {
  const rewards = rewardsOf(group.samples);
  const range = `${formatNumber(Math.min(...rewards))} to ${formatNumber(Math.max(...rewards))}`;
  return el(
    "span.rewards",
    group.numFailed > 0 && el("small.worse", `${group.numFailed} failed`),
    distinct(rewards).length > 1 && el("small", range),
    el("b", formatNumber(group.meanReward)),
  );
}

function stepHeading({ run, savedStep }) {
  return el("h3", isComparison && [runLabel(run), " · "], `${stepTitle(savedStep)}: ${groupCount(savedStep)}`);
}

class GroupList {
  // A long list has a fixed height, so that what is below it stays in place when the filters change.
  node = el(groups.length > ROWS_IN_SIGHT ? "div.groups.long" : "div.groups");
  #groups = [];
  #hasHeadings = false;
  #buttons = new Map();
  #moreButton = el("button.more", "Show more");
  #onSelect;

  /** `onSelect` is called with the group that the user clicks. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    this.#moreButton.onclick = () => onSelect(this.#groups[this.#buttons.size]);
  }

  /** Replace the list. With `hasHeadings`, each step's groups follow a heading with its counts. */
  show(matchingGroups, hasHeadings) {
    this.#groups = matchingGroups;
    this.#hasHeadings = hasHeadings;
    this.#buttons.clear();
    this.node.replaceChildren();
    this.node.scrollTop = 0;
    this.#addPage();
  }

  select(group) {
    const hadFocus = this.node.contains(document.activeElement);
    const position = this.#groups.indexOf(group);
    while (position >= this.#buttons.size) this.#addPage();
    markSelected(this.#buttons, group, this.node, hadFocus);
  }

  focus() {
    this.node.querySelector("[tabindex='0']")?.focus({ preventScroll: true });
  }

  #addPage() {
    const start = this.#buttons.size;
    let previous = this.#groups[start - 1];
    this.#moreButton.remove();
    for (const group of this.#groups.slice(start, start + GROUPS_PER_PAGE)) {
      if (this.#hasHeadings && group.savedStep !== previous?.savedStep) this.node.append(stepHeading(group));
      const place = el("small.place", isComparison && runSwatch(group.run), stepLabel(group));
      const button = el("button.row", place, el("span.preview", group.preview), rewardSummary(group));
      this.#buttons.set(group, withProperties(button, { onclick: () => this.#onSelect(group) }));
      this.node.append(button);
      previous = group;
    }
    if (this.#buttons.size < this.#groups.length) this.node.append(this.#moreButton);
  }
}
