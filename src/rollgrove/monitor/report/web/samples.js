// The "Samples" section: a list of the groups that pass the filters, and the selected group's samples side by side.
// groups.py defines the fields of a group and of a sample.

const GROUPS_PER_PAGE = 100;
const PROMPT_PREVIEW_CHARS = 200;

// The groups of all runs, newest first.
const groups = runs.flatMap((run) => run.groups.map((group) => ({ ...group, run })));
groups.sort((a, b) => b.step - a.step);

// Each order computes a group's sort key from the rewards of its samples that pass the filters. Small keys come first.
// A group without rewards gets the largest key.
const SORT_KEYS = {
  "Newest first": () => 0,
  "Best completion first": (rewards) => -Math.max(-Number.MAX_VALUE, ...rewards),
  "Worst completion first": (rewards) => Math.min(Number.MAX_VALUE, ...rewards),
};

/** Return the rewards of the samples that have one. */
const rewardsOf = (samples) => samples.flatMap(({ reward }) => reward ?? []);

function meanReward(group) {
  const rewards = rewardsOf(group.samples);
  return rewards.length ? sum(rewards) / rewards.length : null;
}

function searchableText(sample) {
  const turnTexts = (sample.turns ?? []).map(([, content]) => content);
  return [sample.text, ...turnTexts, sample.error].join("\n");
}

const stepLabel = (group) => `${group.kind === "training" ? "step" : "eval"} ${group.step}`;

function sampleHeader(sample) {
  const reward = sample.reward == null ? "no reward" : `reward ${formatNumber(sample.reward)}`;
  const sign = sample.advantage > 0 ? "+" : "";
  const finishReason = sample.finish === "stop" ? "" : `, ended by ${sample.finish}`;
  return el(
    "header",
    el("b", reward),
    sample.advantage != null && el("span.advantage", `advantage ${sign}${formatNumber(sample.advantage)}`),
    el("span", pluralize(sample.tokens, "token") + finishReason),
  );
}

/** Return the turns of a multi-turn sample, or the text of a single-turn one. */
function sampleBody(sample) {
  if (sample.turns) {
    return sample.turns.map(([role, content]) => {
      const selector = role === "assistant" ? "div.turn" : "div.turn.observation";
      return el(selector, el("small", role), el("pre", content));
    });
  }
  return sample.text ? el("pre", sample.text) : el("p.quiet", "(empty)");
}

/** Return the sample's TTRL vote and its reward fields, or null if it has neither. */
function sampleFooter(sample, group) {
  const notes = [];
  if (group.votes != null) notes.push(sample.vote == null ? "abstained" : `voted ${sample.vote}`);
  const fields = sample.fields ?? [];
  for (const [name, value] of fields) {
    if (fields.length === 1 && value === sample.reward) continue; // it would repeat the reward
    const text = typeof value === "number" ? formatNumber(value) : value;
    notes.push(`${name} ${text ?? "–"}`);
  }
  return notes.length ? el("footer", notes.map((note) => el("span", note))) : null;
}

function sampleCard(sample, group, passesFilters) {
  const errorSummary = sample.error?.trim().split("\n").at(-1); // the last line of the traceback
  const card = el(
    "article.sample",
    sampleHeader(sample),
    el("div.completion", sampleBody(sample)),
    sample.error && el("details.error", el("summary", errorSummary), el("pre", sample.error)),
    sampleFooter(sample, group),
  );
  if (sample.advantage > 0) card.classList.add("better");
  if (sample.advantage < 0) card.classList.add("worse");
  if (!passesFilters) card.classList.add("dimmed");
  return card;
}

/**
 * Return buttons that lead to the same prompt in other steps and other runs.
 * Training and evaluation groups are mixed, because TTRL evaluates on the rows that it trains on.
 */
function promptHistory(group, selectGroup) {
  const samePrompt = groups.filter((other) => other.row === group.row && other.prompt === group.prompt).reverse();
  const buttons = samePrompt.map((other) => {
    const reward = el("b", formatNumber(meanReward(other), 2));
    const button = el("button", isComparison && runSwatch(other.run), stepLabel(other), reward);
    return withProperties(button, { ariaPressed: String(other === group), onclick: () => selectGroup(other) });
  });
  const caption = samePrompt.length > 1 ? "This prompt during training:" : "This prompt appears once in the report:";
  return el("div.history", el("span.quiet", caption), buttons);
}

/** Return the nodes that show the selected group. */
function groupView(group, passesFilters, selectGroup) {
  const source = `${group.kind}, step ${group.step} · ${group.dataset}, row_index ${group.row}`;
  let answerLabel = "Answer: ";
  if (group.votes != null) answerLabel = `Majority answer (${group.votes} of ${pluralize(group.cast ?? 0, "vote")}): `;
  const nodes = [
    el("p.quiet", isComparison && [runLabel(group.run), " · "], source),
    el("pre.prompt", group.prompt),
    group.answer != null && el("p.answer", el("span.quiet", answerLabel), el("bdi", group.answer)),
    promptHistory(group, selectGroup),
    el("div.cards", group.samples.map((sample) => sampleCard(sample, group, passesFilters(group, sample)))),
  ];
  return nodes.filter(Boolean);
}

function filterForm() {
  const input = (name, type, placeholder) =>
    withProperties(el("input"), { name, type, placeholder, step: "any", ariaLabel: name });
  const select = (name, pairs) => withProperties(el("select", selectOptions(pairs)), { name, ariaLabel: name });
  return el(
    "form.filters",
    input("text", "search", "Text in a prompt or completion"),
    el("label", "Step", input("firstStep", "number", "from"), input("lastStep", "number", "to")),
    el("label", "Reward", input("lowestReward", "number", "from"), input("highestReward", "number", "to")),
    select("kind", [["", "Training and evaluation"], ["training", "Training"], ["evaluation", "Evaluation"]]),
    select("order", Object.keys(SORT_KEYS).map((name) => [name, name])),
    isComparison && select("run", [["", "All runs"], ...runs.map((run, index) => [index, run.label])]),
  );
}

/** Return whether a value is within two bounds. The bounds are the texts of form fields, and "" means no bound. */
function isInRange(value, low, high) {
  if (!low && !high) return true;
  if (value == null) return false;
  return (!low || value >= Number(low)) && (!high || value <= Number(high));
}

/** Return a function that tells whether a sample of a group passes the form's current filters. */
function readFilters(form) {
  const { text, firstStep, lastStep, lowestReward, highestReward, kind, run } = Object.fromEntries(new FormData(form));
  const containsText = (candidate) => candidate.toLowerCase().includes(text.toLowerCase());
  return (group, sample) =>
    (!kind || group.kind === kind) &&
    (!run || group.run === runs[run]) &&
    isInRange(group.step, firstStep, lastStep) &&
    isInRange(sample.reward, lowestReward, highestReward) &&
    (!text || containsText(searchableText(sample)) || containsText(group.prompt ?? ""));
}

/** Return the groups in which at least one sample passes the filters, sorted by `sortKey`. */
function findGroups(passesFilters, sortKey) {
  const matches = [];
  for (const group of groups) {
    const samples = group.samples.filter((sample) => passesFilters(group, sample));
    if (samples.length) matches.push({ group, key: sortKey(rewardsOf(samples)) });
  }
  return matches.sort((a, b) => a.key - b.key).map(({ group }) => group);
}

function samplesSection() {
  if (!groups.length) {
    const explanation = "No samples are saved: no step has finished, or log.rollout_mb is 0.";
    return section("samples", "Samples", el("p.quiet", explanation));
  }
  const form = filterForm();
  const countLine = el("p.quiet.count");
  const groupList = el("div.groups");
  const groupPanel = el("div.group");
  const buttonByGroup = new Map();
  let passesFilters;
  let matchingGroups;

  function selectGroup(group) {
    for (const [other, button] of buttonByGroup) button.ariaPressed = String(other === group);
    const nodes = group ? groupView(group, passesFilters, selectGroup) : [];
    groupPanel.replaceChildren(...nodes);
  }

  function showNextPage() {
    for (const group of matchingGroups.slice(buttonByGroup.size, buttonByGroup.size + GROUPS_PER_PAGE)) {
      const button = el(
        "button",
        el("small", isComparison && runSwatch(group.run), stepLabel(group)),
        el("span", group.prompt?.slice(0, PROMPT_PREVIEW_CHARS)),
        el("b", formatNumber(meanReward(group), 2)),
      );
      buttonByGroup.set(group, withProperties(button, { onclick: () => selectGroup(group) }));
    }
    groupList.replaceChildren(...buttonByGroup.values());
    if (buttonByGroup.size < matchingGroups.length) {
      groupList.append(withProperties(el("button.more", "Show more"), { onclick: showNextPage }));
    }
  }

  function applyFilters() {
    passesFilters = readFilters(form);
    matchingGroups = findGroups(passesFilters, SORT_KEYS[form.elements.order.value]);
    const numMatching = matchingGroups.length.toLocaleString("en");
    countLine.textContent = `${numMatching} of ${pluralize(groups.length, "group")}, with their mean rewards`;
    buttonByGroup.clear();
    showNextPage();
    selectGroup(matchingGroups[0]);
  }

  withProperties(form, { oninput: applyFilters, onsubmit: (event) => event.preventDefault() });
  applyFilters();
  return section("samples", "Samples", form, countLine, el("div.browser", groupList, groupPanel));
}
