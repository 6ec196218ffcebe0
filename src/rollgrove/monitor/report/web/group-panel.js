// The selected group: buttons that lead to other steps, and below them its prompt, its votes and its samples.

function tallyRow(answer, votes, total, note) {
  const bar = withStyle(el("span"), { width: `${(100 * votes) / total}%` });
  return el("li", el("span", answer, note && el("small", ` ${note}`)), el("span.share", bar), el("b", votes));
}

/** Return a TTRL group's majority answer, its true label if it has one, and its votes by answer. */
function voteNodes({ answer, vote }) {
  const { forAnswer, cast, counted, tally, label, matchesLabel } = vote;
  const rows = tally.map(([text, votes]) => tallyRow(el("bdi", text), votes, counted, text === answer && "majority"));
  const numAbstained = counted - sum(tally.map(([, votes]) => votes));
  if (numAbstained > 0) rows.push(tallyRow(el("i", "no answer"), numAbstained, counted));

  let majority = `No majority: none of the ${pluralize(cast ?? 0, "sample")} has an answer.`;
  if (answer != null) {
    const caption = `Majority answer (${forAnswer} of ${pluralize(cast ?? 0, "vote")}): `;
    majority = [el("span.quiet", caption), el("bdi", answer)];
  }
  const verdict = matchesLabel ? el("b.better", "The majority is right.") : el("b.worse", "The majority is wrong.");
  const hasVerdict = answer != null && matchesLabel != null;
  return [
    el("p.answer", majority),
    label != null && el("p.label", el("span.quiet", "True label: "), el("bdi", label), " ", hasVerdict && verdict),
    el("ul.tally", rows),
    counted < cast && el("p.quiet", `Only the votes of the ${pluralize(counted, "trained sample")} were saved.`),
  ];
}

function groupNodes(group, filters) {
  const numShown = group.samples.length;
  const lacksOpening = group.savedStep.isVersion1 && group.samples[0].turns;
  const openingNote = "An older rollgrove saved only the row's prompt, without any system prompt or text from reset.";
  const sizeNote = `${numShown} of ${pluralize(group.size, "sample")}. ${hasRewards ? THINNING_RULE : ""}`;
  return [
    lacksOpening && el("p.quiet", openingNote),
    !hasSeveralOpenings(group) && openingNode(group.opening, filters),
    group.vote ? voteNodes(group) : answerNode(group.answer),
    numShown < group.size && el("p.quiet.size", sizeNote),
    sampleCards(group, filters),
  ];
}

/** The panel's buttons stay in the page when another group is shown, so that they keep the keyboard focus. */
class GroupPanel {
  #previousButton = withProperties(el("button.previous", "←"), { ariaLabel: "Previous step" });
  #nextButton = withProperties(el("button.next", "→"), { ariaLabel: "Next step" });
  #title = withProperties(el("p.title"), { ariaLive: "polite" });
  #history = el("div.history");
  #historyButtons = new Map();
  #body = withProperties(el("div.body"), { tabIndex: -1 });
  #onSelect;

  /** `onSelect` is called with a group, and `onStep` with -1 or 1. */
  constructor(onSelect, onStep) {
    this.#onSelect = onSelect;
    this.#previousButton.onclick = () => onStep(-1);
    this.#nextButton.onclick = () => onStep(1);
    const stepper = el("div.stepper", this.#previousButton, this.#nextButton, this.#title);
    this.node = el("div.group", stepper, this.#history, this.#body);
  }

  /** Show a group, or nothing if it is undefined. `canStep` tells whether there is a step in a direction. */
  show(group, filters, canStep) {
    this.node.hidden = !group;
    if (!group) {
      this.#body.replaceChildren();
      return;
    }
    // A button that is really disabled would lose the focus.
    this.#previousButton.ariaDisabled = String(!canStep(-1));
    this.#nextButton.ariaDisabled = String(!canStep(1));
    const source = ` · ${group.dataset}, row_index ${group.row}`;
    const title = [isComparison && [runLabel(group.run), " · "], el("b", stepTitle(group)), source];
    const counts = [`The report has ${groupCount(group.savedStep)} of this step.`, ...thinningNotes(group.savedStep)];
    this.#title.replaceChildren(el("span", title), el("small", counts.join(" ")));
    this.#showHistory(group);
    const bodyHadFocus = this.#body.contains(document.activeElement);
    this.#body.replaceChildren(el("div", groupNodes(group, filters)));
    if (bodyHadFocus) this.#body.focus({ preventScroll: true });
  }

  /** Return the group that is `direction` buttons away in the prompt's history, if the focus is on such a button. */
  focusedHistoryNeighbour(group, direction) {
    if (!this.#history.contains(document.activeElement)) return undefined;
    const samePrompt = [...this.#historyButtons.keys()];
    return samePrompt[samePrompt.indexOf(group) + direction] ?? group;
  }

  /** Show buttons that lead to the same prompt in other steps and other runs, with their mean rewards. */
  #showHistory(group) {
    const hadFocus = this.#history.contains(document.activeElement);
    if (!this.#historyButtons.has(group)) {
      const samePrompt = groups.filter((other) => isSamePrompt(group, other)).reverse();
      this.#historyButtons = new Map(samePrompt.map((other) => [other, this.#historyButton(other)]));
      const caption = hasRewards ? "This prompt's mean reward:" : "This prompt is in:";
      this.#history.replaceChildren(el("span.quiet", caption), ...this.#historyButtons.values());
    }
    markSelected(this.#historyButtons, group, this.#history, hadFocus);
  }

  #historyButton(group) {
    const reward = hasRewards && !isDemonstration(group) && el("b", formatNumber(group.meanReward));
    const button = el("button", isComparison && runSwatch(group.run), stepLabel(group), reward);
    return withProperties(button, { onclick: () => this.#onSelect(group) });
  }
}
