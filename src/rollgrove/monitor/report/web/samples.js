// The "Samples" section. It connects the filters, the list of groups, the selected group's panel and the arrow keys.

const KEYS_HELP = "← and → change the step. In the list, ↑ and ↓ change the group.";

class SampleBrowser {
  #form = filterForm();
  #count = el("p.quiet.count");
  #list = groupList((group) => this.#choose(group));
  #panel = new GroupPanel((group) => this.#choose(group), (direction) => this.#clickStep(direction));
  #filters;
  #matchingGroups = [];
  #selected;

  constructor() {
    this.node = el("div.browser", this.#form, this.#count, this.#list.node, this.#panel.node);
    this.#form.oninput = (event) => this.#onFilterInput(event);
    addEventListener("keydown", (event) => this.#onKeyDown(event));
    onViewLoaded(() => {
      fillFormFromView(this.#form);
      this.#applyFilters();
      this.#select(groups.find(({ id }) => id === view.get("group")) ?? this.#matchingGroups[0]);
    });
  }

  #onFilterInput({ target }) {
    this.#applyFilters();
    const keepsGroup = target.name !== "order" && this.#matchingGroups.includes(this.#selected);
    this.#choose(keepsGroup ? this.#selected : this.#matchingGroups[0]);
  }

  #applyFilters() {
    this.#keepPageHeight();
    this.#filters = readForm(this.#form);
    setView(this.#filters);
    this.#matchingGroups = findGroups(this.#filters);
    const count = `${formatCount(this.#matchingGroups.length)} of the report's ${pluralize(groups.length, "group")}`;
    const remark = hasRewards ? ", with their mean rewards" : "";
    this.#count.replaceChildren(`${count}${remark}. `, el("span.keys", KEYS_HELP));
    this.#list.show(this.#matchingGroups, this.#filters.order ? null : headingOfNewStep);
  }

  /** Select a group, and record that in the URL. */
  #choose(group) {
    this.#select(group);
    saveView();
  }

  #select(group) {
    this.#keepPageHeight();
    this.#selected = group;
    setView({ group: group?.id ?? "" });
    this.#list.select(group);
    this.#panel.show(group, this.#filters, (direction) => Boolean(this.#groupInNextStep(direction)));
  }

  /** Keep the section as tall as the window needs. If the page became shorter than that, the browser would scroll. */
  #keepPageHeight() {
    this.node.style.minHeight = `${Math.max(0, innerHeight - this.node.getBoundingClientRect().top)}px`;
  }

  /** Whether the filters ask for a single step. The arrows then move that filter along. */
  get #showsOneStep() {
    return this.#filters.firstStep !== "" && this.#filters.firstStep === this.#filters.lastStep;
  }

  /** Return a matching group in the nearest step before (-1) or after (1). The same prompt is preferred. */
  #groupInNextStep(direction) {
    const selected = this.#selected;
    let candidates = this.#matchingGroups;
    if (this.#showsOneStep) candidates = findGroups({ ...this.#filters, firstStep: "", lastStep: "" });
    const isSameSeries = (group) => group.run === selected.run && group.kind === selected.kind;
    const distanceTo = (group) => direction * (group.step - selected.step);
    const ahead = candidates.filter((group) => isSameSeries(group) && distanceTo(group) > 0);
    const nearest = ahead.reduce((least, group) => Math.min(least, distanceTo(group)), Infinity);
    const inStep = ahead.filter((group) => distanceTo(group) === nearest);
    return inStep.find((group) => isSamePrompt(group, selected)) ?? inStep[0];
  }

  #clickStep(direction) {
    this.#step(direction);
    saveView();
  }

  #step(direction) {
    const group = this.#panel.focusedHistoryNeighbour(this.#selected, direction) ?? this.#groupInNextStep(direction);
    if (!group) return;
    const listHadFocus = this.#list.node.contains(document.activeElement);
    if (this.#showsOneStep) {
      this.#form.elements.firstStep.value = group.step;
      this.#form.elements.lastStep.value = group.step;
      this.#applyFilters();
    }
    this.#select(group);
    if (listHadFocus) this.#list.focus();
  }

  #onKeyDown(event) {
    const { top, bottom } = this.node.getBoundingClientRect();
    const isInSight = top < innerHeight && bottom > 0;
    if (!isFreeKey(event) || !isInSight || !this.#selected) return;

    if (STEP_KEYS.has(event.key)) {
      event.preventDefault();
      this.#step(STEP_KEYS.get(event.key));
    } else if (LIST_KEYS.has(event.key) && event.target.closest(".groups, .stepper")) {
      event.preventDefault();
      const position = this.#matchingGroups.indexOf(this.#selected) + LIST_KEYS.get(event.key);
      this.#select(this.#matchingGroups[position] ?? this.#selected);
    }
  }
}

function samplesSection() {
  const explanation = "No samples are saved: no step has finished, or log.rollout_mb is 0.";
  return section("samples", "Samples", groups.length ? new SampleBrowser().node : el("p.quiet", explanation));
}
