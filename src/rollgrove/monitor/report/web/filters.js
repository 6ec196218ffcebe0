// The filters and the order of the samples. The names of the form's fields are also their names in the view.

const KINDS = [["", "Training and evaluation"], ["training", "Training"], ["evaluation", "Evaluation"]];
const ORDERS = [["", "Newest first"], ["worst", "Worst completion first"], ["best", "Best completion first"]];
// Multiplying rewards by this sign makes the wanted ones the smallest.
const ORDER_SIGNS = new Map([["worst", 1], ["best", -1]]);

function filterForm() {
  const input = (name, type, ariaLabel, placeholder = "") =>
    withProperties(el("input"), { name, type, ariaLabel, placeholder, step: "any" });
  const select = (name, pairs) => withProperties(el("select", selectOptions(pairs)), { name, ariaLabel: name });
  const bound = (title, name, word) => input(name, "number", `${title} ${word}`, word);
  const range = (title, low, high) => el("label", title, bound(title, low, "from"), bound(title, high, "to"));
  const form = el(
    "form.controls",
    input("text", "search", "Search", "Text in a prompt or completion"),
    range("Step", "firstStep", "lastStep"),
    hasRewards && range("Reward", "lowestReward", "highestReward"),
    select("kind", KINDS),
    taskNames.length > 1 && select("task", [["", "All tasks"], ...taskNames.map((task) => [task, task])]),
    hasRewards && select("order", ORDERS),
    isComparison && select("run", [["", "All runs"], ...runs.map((run, index) => [index, run.label])]),
    hasRewards && el("label", input("failed", "checkbox", "Only failed samples"), "Only failed"),
    el("label", input("thinking", "checkbox", "Unfold thinking"), "Unfold thinking"),
  );
  // Without this, Firefox would restore the fields after a reload, although the URL decides.
  return withProperties(form, { autocomplete: "off", onsubmit: (event) => event.preventDefault() });
}

/** Return the value of each field by its name. A checkbox that is off has an empty value. */
function readForm(form) {
  const valueOf = (field) => (field.type === "checkbox" && !field.checked ? "" : field.value);
  return Object.fromEntries([...form.elements].map((field) => [field.name, valueOf(field)]));
}

function fillFormFromView(form) {
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = view.has(field.name);
    else field.value = view.get(field.name) ?? "";
  }
}

/** Return whether a value is within two bounds. The bounds are the texts of form fields, and "" means no bound. */
function isInRange(value, low, high) {
  return (!low || value >= Number(low)) && (!high || value <= Number(high));
}

/** Return whether a reward is within the bounds, either exactly or as it is shown: 0.667 finds a reward of 2/3. */
function isRewardInRange(reward, low, high) {
  if (!low && !high) return true;
  return reward != null && (isInRange(reward, low, high) || isInRange(roundForDisplay(reward), low, high));
}

const containsText = (candidate, text) => Boolean(candidate?.toLowerCase().includes(text.toLowerCase()));

function branchTexts({ opening, turns, completion }) {
  const messages = [...opening.messages, ...(turns ?? [completion])];
  return messages.flatMap(({ thinking, text, toolCalls }) => [thinking, text, toolCalls]);
}

function searchableTexts(group, sample) {
  const branches = [...(sample.forks ?? []), { ...sample, opening: sample.opening ?? group.opening }];
  return [...branches.flatMap(branchTexts), sample.returned, sample.error, group.prompt];
}

function passesFilters(group, sample, filters) {
  const { text, firstStep, lastStep, lowestReward, highestReward, kind, task, run, failed } = filters;
  return (
    (!kind || group.kind === kind) &&
    (!task || group.task === task) &&
    (!run || group.run === runs[run]) &&
    (!failed || sample.error != null) &&
    isInRange(group.step, firstStep, lastStep) &&
    isRewardInRange(sample.reward, lowestReward, highestReward) &&
    (!text || searchableTexts(group, sample).some((candidate) => containsText(candidate, text)))
  );
}

/** Return the smallest of the rewards times the order's sign. Without rewards, the key is larger than any other. */
const sortKey = (rewards, sign) => Math.min(Number.MAX_VALUE, ...rewards.map((reward) => sign * reward));

/** Return the groups in which at least one sample passes the filters, in the chosen order. */
function findGroups(filters) {
  const sign = ORDER_SIGNS.get(filters.order);
  const matches = [];
  for (const group of groups) {
    const samples = group.samples.filter((sample) => passesFilters(group, sample, filters));
    if (samples.length) matches.push({ group, rewards: rewardsOf(samples) });
  }
  if (sign) {
    const byMean = (a, b) => sign * ((a.group.meanReward ?? 0) - (b.group.meanReward ?? 0));
    matches.sort((a, b) => sortKey(a.rewards, sign) - sortKey(b.rewards, sign) || byMean(a, b));
  }
  return matches.map(({ group }) => group);
}

/** Return a group's samples: first those that pass the filters, and then the others, each in the chosen order. */
function sortSamples(group, filters) {
  const sign = ORDER_SIGNS.get(filters.order);
  const keyOf = (sample) => (sign ? sortKey(rewardsOf([sample]), sign) : 0);
  const isLeftOut = (sample) => !passesFilters(group, sample, filters);
  return [...group.samples].sort((a, b) => isLeftOut(a) - isLeftOut(b) || keyOf(a) - keyOf(b));
}
