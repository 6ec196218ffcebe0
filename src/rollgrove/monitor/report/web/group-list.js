// The list of the groups that pass the filters.

/** Return a group's mean reward, and the range of its rewards if they differ. */
function rewardSummary(group) {
  if (!hasRewards || isDemonstration(group)) return null;
  const rewards = rewardsOf(group.samples);
  const range = `${formatNumber(Math.min(...rewards))} to ${formatNumber(Math.max(...rewards))}`;
  return el(
    "span.rewards",
    group.numFailed > 0 && el("small.worse", `${group.numFailed} failed`),
    distinct(rewards).length > 1 && el("small", range),
    el("b", formatNumber(group.meanReward)),
  );
}

function stepHeading(group) {
  return el("h3", isComparison && [runLabel(group.run), " · "], `${stepTitle(group)}: ${groupCount(group.savedStep)}`);
}

/** Return a heading with the counts of a group's step, or null if the previous group is of the same step. */
const headingOfNewStep = (group, previous) => (group.savedStep === previous?.savedStep ? null : stepHeading(group));

function groupButton(group) {
  const place = el("small.place", isComparison && runSwatch(group.run), stepLabel(group));
  const task = group.task != null && el("small.set-name", group.task);
  const preview = [previewImageNode(group.opening), el("span.preview", group.preview)];
  return el("button.row", place, task, preview, rewardSummary(group));
}

function groupList(onSelect) {
  // A long list has a fixed height, so that what is below it stays in place when the filters change.
  const node = el(groups.length > ROWS_IN_SIGHT ? "div.list.groups.long" : "div.list.groups");
  return new SelectionList(node, groupButton, onSelect);
}
