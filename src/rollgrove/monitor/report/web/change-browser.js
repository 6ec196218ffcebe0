// The section "What was learned and lost". It connects the choice of two evaluations, the counts, the list of changed
// prompts, the selected prompt's completions and the arrow keys.

const CHANGE_KEYS_HELP = "↑ and ↓ change the prompt, and ← and → the second step.";

/** Return the form. The names of its fields are also their names in the view. */
function changeForm() {
  const select = (name, pairs) => withProperties(el("select", selectOptions(pairs)), { name });
  const choices = evaluations.map((evaluation) => [evaluation.id, evaluationName(evaluation)]);
  const sets = [["", "All"], ...changes.sets.map((name) => [name, name])];
  const tasks = distinct(changes.sets.map(taskOfSet)).filter(Boolean);
  const taskChoices = [["", "All"], ...tasks.map((task) => [task, task])];
  const thinking = withProperties(el("input"), { type: "checkbox", name: "changeThinking" });
  const form = el(
    "form.controls",
    el("label", "From", select("from", choices)),
    el("label", "to", select("to", choices)),
    tasks.length > 1 && el("label", "Task", select("changeTask", taskChoices)),
    changes.sets.length > Math.max(1, tasks.length) && el("label", "Eval set", select("set", sets)),
    el("label", thinking, "Unfold thinking"),
  );
  return withProperties(form, { autocomplete: "off" });
}

const hasBothSides = ({ before, after }) => Boolean(before.examples && after.examples);

class ChangeBrowser {
  #form = changeForm();
  #kindButtons = new Map(CHANGE_KINDS.map((kind) => [kind, el(`button.${kind.name}`)]));
  #notes = withProperties(el("div.coverage"), { ariaLive: "polite" });
  #listNote = el("p.quiet.listed");
  #list = new SelectionList(el("div.list"), changeButton, (item) => this.#choose(item));
  #panel = withProperties(el("div.pair"), { tabIndex: -1 });
  #comparison;
  #listed = [];
  #selected;

  constructor() {
    const kinds = el("div.kinds", [...this.#kindButtons.values()]);
    this.node = el("div", this.#form, kinds, this.#notes, this.#listNote, this.#list.node, this.#panel);
    this.#form.oninput = () => {
      this.#applyForm();
      saveView();
    };
    for (const [kind, button] of this.#kindButtons) {
      button.onclick = () => {
        setView({ change: kind.name, prompt: "" });
        this.#showList();
        saveView();
      };
    }
    onViewLoaded(() => this.#load());
  }

  #load() {
    fillFormFromView(this.#form);
    const { from, to, set, changeTask } = this.#form.elements;
    const [defaultFrom, defaultTo] = changes.defaultPair;
    from.value ||= defaultFrom ?? evaluations[0].id;
    to.value ||= defaultTo ?? evaluations.at(-1).id;
    if (set) set.value ||= "";
    if (changeTask) changeTask.value ||= "";
    this.#compare();
  }

  #applyForm() {
    setView(readForm(this.#form));
    this.#compare();
  }

  #compare() {
    const { from, to, set, changeTask: task } = readForm(this.#form);
    const comparison = compareEvaluations(evaluationById(from), evaluationById(to), { set, task });
    this.#comparison = comparison;
    for (const [kind, button] of this.#kindButtons) {
      const count = this.#itemsOf(kind).length;
      const number = el(count ? `b.${kind.tone}` : "b", formatCount(count));
      button.replaceChildren(number, " ", kind.title, el("small", kind.note));
    }
    const warnings = comparisonWarnings(comparison).map((text) => el("div.warning", el("p", text)));
    const counts = el("p", countsNote(comparison), " ", el("span.quiet", meaningNotes(comparison).join(" ")));
    this.#notes.replaceChildren(counts, ...warnings);
    this.#showList();
  }

  #itemsOf(kind) {
    return this.#comparison.items.filter((item) => item.kind === kind.name);
  }

  /** List the prompts of the chosen kind, the largest change first. Without a choice, take the first kind with any. */
  #showList() {
    const kind =
      CHANGE_KINDS.find(({ name }) => name === view.get("change")) ??
      CHANGE_KINDS.find((each) => this.#itemsOf(each).length) ??
      CHANGE_KINDS[0];
    for (const [each, button] of this.#kindButtons) button.ariaPressed = String(each === kind);

    const items = this.#itemsOf(kind);
    this.#listed = items.filter(hasBothSides).sort((a, b) => Math.abs(b.size) - Math.abs(a.size));
    const numListed = this.#listed.length;
    const unlisted = numListed < items.length && unlistedNote(this.#comparison, numListed, items.length);
    this.#listNote.replaceChildren(el("span", unlisted, numListed > 0 && el("span.keys", CHANGE_KEYS_HELP)));

    const listHadFocus = this.#list.node.contains(document.activeElement);
    this.#list.node.hidden = !numListed;
    this.#list.node.classList.toggle("long", numListed > ROWS_IN_SIGHT);
    this.#list.show(this.#listed);
    this.#select(this.#listed.find(({ prompt }) => prompt.id === view.get("prompt")) ?? this.#listed[0]);
    if (!listHadFocus) return;
    if (numListed) this.#list.focus();
    else this.#kindButtons.get(kind).focus({ preventScroll: true });
  }

  /** Select a prompt, and record that in the URL. */
  #choose(item) {
    this.#selectInView(item);
    saveView();
  }

  #selectInView(item) {
    setView({ ...readForm(this.#form), change: item.kind, prompt: item.prompt.id });
    this.#select(item);
  }

  #select(item) {
    this.#selected = item;
    this.#list.select(item);
    const filters = { thinking: this.#form.elements.changeThinking.checked };
    const panelHadFocus = this.#panel.contains(document.activeElement);
    this.#panel.replaceChildren(...(item ? changeNodes(item, filters) : []));
    if (panelHadFocus) this.#panel.focus({ preventScroll: true });
  }

  /** Move the second evaluation to the previous (-1) or the next (1) one of its run. */
  #step(direction) {
    const { to } = this.#comparison;
    const neighbour = evaluations[evaluations.indexOf(to) + direction];
    if (neighbour?.run !== to.run) return;
    this.#form.elements.to.value = neighbour.id;
    this.#applyForm();
  }

  /** Handle a key that was pressed while the focus was in the section. */
  onKeyDown(event) {
    if (!isFreeKey(event)) return;
    if (STEP_KEYS.has(event.key)) {
      event.preventDefault();
      this.#step(STEP_KEYS.get(event.key));
    } else if (LIST_KEYS.has(event.key) && this.#selected && event.target.closest(".list, .kinds")) {
      event.preventDefault();
      const position = this.#listed.indexOf(this.#selected) + LIST_KEYS.get(event.key);
      this.#selectInView(this.#listed[position] ?? this.#selected);
    }
  }
}

function changesSection() {
  const title = "What was learned and lost";
  if (evaluations.length > 1) {
    const browser = new ChangeBrowser();
    return withProperties(section("changes", title, browser.node), { onkeydown: (event) => browser.onKeyDown(event) });
  }
  if (!metricNames.includes("eval/reward")) return null;
  const explanation = omittedEvaluationsNote || "This needs two saved evaluations, of one run or of two.";
  return section("changes", title, el("p.quiet", explanation));
}
