// The sample browser: a list of the groups that pass the filters, and one group's samples side by side.

const PAGE = 100;
const groups = runs.flatMap((run) => run.groups.map((group) => ({ ...group, run })));
groups.sort((a, b) => b.step - a.step);

function meanReward(group) {
  const rewards = group.samples.flatMap(({ reward }) => reward ?? []);
  return rewards.length ? sum(rewards) / rewards.length : null;
}

// By the best or the worst of the samples that pass the filters. A group without rewards comes last.
const ORDERS = {
  "Newest first": () => 0,
  "Best reply first": (rewards) => -Math.max(-Number.MAX_VALUE, ...rewards),
  "Worst reply first": (rewards) => Math.min(Number.MAX_VALUE, ...rewards),
};

const textOf = (sample) => [sample.text, ...(sample.turns ?? []).map(([, content]) => content), sample.error].join("\n");

function sampleCard(sample, group, matches) {
  const tone = sample.advantage > 0 ? "better" : sample.advantage < 0 ? "worse" : "";
  const facts = [
    el("b", sample.reward == null ? "no reward" : `reward ${number(sample.reward)}`),
    sample.advantage != null && el("span.advantage", `advantage ${sample.advantage > 0 ? "+" : ""}${number(sample.advantage)}`),
    el("span", counted(sample.tokens, "token") + (sample.finish === "stop" ? "" : `, ended by ${sample.finish}`)),
  ];
  const turns = sample.turns?.map(([role, content]) => el(`div.turn.${role === "assistant" ? "" : "told"}`, el("small", role), el("pre", content)));
  const fields = (sample.fields ?? []).filter(([, value]) => sample.fields.length > 1 || value !== sample.reward);
  const notes = fields.map(([name, value]) => `${name} ${typeof value === "number" ? number(value) : (value ?? "–")}`);
  if (group.votes != null) notes.unshift(sample.vote == null ? "abstained" : `voted ${sample.vote}`);
  return el(
    `article.sample.${tone}.${matches ? "" : "dimmed"}`,
    el("header", facts),
    el("div.said", turns ?? (sample.text ? el("pre", sample.text) : el("p.quiet", "(empty)"))),
    sample.error && el("details.error", el("summary", sample.error.trim().split("\n").at(-1)), el("pre", sample.error)),
    notes.length > 0 && el("footer", notes.map((note) => el("span", note))),
  );
}

const when = (group) => `${group.kind === "training" ? "step" : "eval"} ${group.step}`;

/** The same prompt at other steps, and in other runs. TTRL evaluates on the rows that it trains on. */
function trail(group, choose) {
  const visits = groups.filter((other) => other.row === group.row && other.prompt === group.prompt).reverse();
  const chips = visits.map((visit) =>
    having(el("button", several && swatch(runs.indexOf(visit.run)), when(visit), el("b", number(meanReward(visit), 2))), {
      ariaPressed: String(visit === group),
      onclick: () => choose(visit),
    }),
  );
  return el("div.trail", el("span.quiet", visits.length > 1 ? "This prompt through training:" : "This prompt is here once:"), chips);
}

function groupView(group, passes, choose) {
  const answer = group.votes == null ? "Answer: " : `Voted answer (${group.votes} of ${counted(group.cast ?? 0, "vote")}): `;
  return [
    el("p.quiet", several && [runLabel(group.run), " · "], `${group.kind}, step ${group.step} · ${group.dataset}, row_index ${group.row}`),
    el("pre.prompt", group.prompt),
    group.answer != null && el("p.answer", el("span.quiet", answer), el("bdi", group.answer)),
    trail(group, choose),
    el("div.cards", group.samples.map((sample) => sampleCard(sample, group, passes(group, sample)))),
  ].filter(Boolean);
}

function filterForm() {
  const input = (name, type, placeholder) => having(el("input"), { name, type, placeholder, step: "any", ariaLabel: name });
  const select = (name, pairs) => having(el("select", options(pairs)), { name, ariaLabel: name });
  return el(
    "form.filters",
    input("text", "search", "Text in a prompt or reply"),
    el("label", "Step", input("firstStep", "number", "from"), input("lastStep", "number", "to")),
    el("label", "Reward", input("lowestReward", "number", "from"), input("highestReward", "number", "to")),
    select("kind", [["", "Training and evaluation"], ["training", "Training"], ["evaluation", "Evaluation"]]),
    select("order", Object.keys(ORDERS).map((name) => [name, name])),
    several && select("run", [["", "All runs"], ...runs.map((run, index) => [index, run.label])]),
  );
}

function filterOf(form) {
  const { text, firstStep, lastStep, lowestReward, highestReward, kind, run } = Object.fromEntries(new FormData(form));
  const within = (value, low, high) => (!low && !high) || (value != null && (!low || value >= +low) && (!high || value <= +high));
  const has = (haystack) => haystack.toLowerCase().includes(text.toLowerCase());
  return (group, sample) =>
    (!kind || group.kind === kind) &&
    (!run || group.run === runs[run]) &&
    within(group.step, firstStep, lastStep) &&
    within(sample.reward, lowestReward, highestReward) &&
    (!text || has(textOf(sample)) || has(group.prompt ?? ""));
}

function samplesSection() {
  if (!groups.length) return section("samples", "Samples", el("p.quiet", "None are saved: no step has ended, or log.rollout_mb is 0."));
  const form = filterForm(), count = el("p.quiet.count"), list = el("div.groups"), view = el("div.group"), rows = new Map();
  let passes, found;

  function choose(group) {
    for (const [other, row] of rows) row.ariaPressed = String(other === group);
    view.replaceChildren(...(group ? groupView(group, passes, choose) : []));
  }

  function extend() {
    for (const group of found.slice(rows.size, rows.size + PAGE)) {
      const where = el("small", several && swatch(runs.indexOf(group.run)), when(group));
      const row = el("button", where, el("span", group.prompt?.slice(0, 200)), el("b", number(meanReward(group), 2)));
      rows.set(group, having(row, { onclick: () => choose(group) }));
    }
    const more = having(el("button.more", "Show more"), { onclick: extend });
    list.replaceChildren(...rows.values(), ...(rows.size < found.length ? [more] : []));
  }

  function refresh() {
    passes = filterOf(form);
    found = groups
      .map((group) => [group, group.samples.filter((sample) => passes(group, sample))])
      .filter(([, samples]) => samples.length)
      .map(([group, samples]) => [group, ORDERS[form.elements.order.value](samples.flatMap(({ reward }) => reward ?? []))])
      .sort((a, b) => a[1] - b[1])
      .map(([group]) => group);
    count.textContent = `${found.length.toLocaleString("en")} of ${counted(groups.length, "group")}, with their mean rewards`;
    rows.clear();
    extend();
    choose(found[0]);
  }

  having(form, { oninput: refresh, onsubmit: (event) => event.preventDefault() });
  refresh();
  return section("samples", "Samples", form, count, el("div.browser", list, view));
}
