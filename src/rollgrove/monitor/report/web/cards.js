// The card of one sample, and the messages of a conversation.

// A longer system prompt is folded, since it is the same in most groups.
const MAX_UNFOLDED_SYSTEM_CHARS = 600;
// If no completion of a group is longer than this, its cards are shown side by side.
const MAX_COMPACT_CHARS = 80;

/** Return a folded text. It starts unfolded if it has the text that the user is searching for. */
function foldedText(selector, title, text, filters, isOpen = false) {
  const summary = el("summary", `${title} (${pluralize(text.length, "character")})`);
  const hasMatch = Boolean(filters.text) && containsText(text, filters.text);
  return withProperties(el(selector, summary, el("pre", text)), { open: isOpen || hasMatch });
}

/** Return the nodes of what the model or the user said: any thinking, folded, and then the rest. */
function messageBody({ thinking, isUnfinished, text, toolCalls }, filters) {
  const isEmpty = !text.trim() && !toolCalls;
  let emptyNote = text ? "(only white space)" : "(empty)";
  if (isUnfinished) emptyNote = "No response: the completion ended before its thinking did.";
  else if (thinking != null) emptyNote = "No response after the thinking.";
  return [
    thinking != null && foldedText("details.thinking", "Thinking", thinking, filters, Boolean(filters.thinking)),
    isEmpty ? el("p.quiet", emptyNote) : el("pre.text", text, toolCalls),
  ];
}

function messageNode(message, filters) {
  const selector = message.role === "assistant" ? "div.turn" : "div.turn.given";
  if (message.role === "system" && message.text.length > MAX_UNFOLDED_SYSTEM_CHARS) {
    return el(selector, foldedText("details", "system", message.text, filters));
  }
  return el(selector, el("small", message.role, message.name && `: ${message.name}`), messageBody(message, filters));
}

/** Return the messages before a completion. The rendered text adds what the chat template wrote, such as tools. */
function openingNode({ messages, rendered, images }, filters) {
  // A prompt that is too long is truncated after it is rendered, so only the rendered text shows the cut.
  // The text for an image differs there too, so with images a cut can't be told from that.
  const isChanged = rendered != null && !images && !rendered.includes(messages.at(-1).text.trim());
  const title = `The exact text that the model saw${isChanged ? ", in which the last message is cut or changed" : ""}`;
  const renderedNode = rendered != null && foldedText("details.rendered", title, rendered, {}, isChanged);
  return el("div.opening", imagesNode(images), messages.map((message) => messageNode(message, filters)), renderedNode);
}

function sampleHeader(sample) {
  let reward = `reward ${formatNumber(sample.reward)}`;
  if (sample.reward == null) reward = sample.error ? "failed" : "no reward";
  if (sample.isPenalized) reward += ", for an exception";
  const showsReward = hasRewards || sample.reward != null;
  const sign = sample.advantage > 0 ? "+" : "";
  const finishReason = sample.finish === "stop" ? "" : `, ended by ${sample.finish}`;
  return el(
    "header",
    showsReward && withProperties(el("b", reward), { title: sample.reward ?? "" }),
    sample.advantage != null && el("span.advantage", `advantage ${sign}${formatNumber(sample.advantage)}`),
    el("span", pluralize(sample.tokens, "token") + finishReason),
    el("span", `sample ${sample.index}`),
  );
}

/** Return the header of a sequence of SFT's data. It has no reward, and the turns of others are not in the loss. */
function demonstrationHeader({ tokens, untrainedTokens = 0, index }) {
  const trained = `${pluralize(tokens - untrainedTokens, "token")} in the loss`;
  const untrained = untrainedTokens > 0 && el("span", `${formatCount(untrainedTokens)} more are only context`);
  return el("header", el("b", "training data"), el("span", trained), untrained, el("span", `sequence ${index}`));
}

/** Return the sample's TTRL vote and its reward fields, or null if it has neither. */
function sampleFooter(sample, group) {
  const notes = [];
  if (group.vote) notes.push(sample.vote == null ? "abstained" : `voted ${sample.vote}`);
  const fields = sample.fields ?? [];
  for (const [name, value] of fields) {
    if (fields.length === 1 && value === sample.reward) continue; // it would repeat the reward
    const text = typeof value === "number" ? formatNumber(value) : value;
    notes.push(`${name} ${text ?? "–"}`);
  }
  return notes.length ? el("footer", notes.map((note) => el("span", note))) : null;
}

/** Return whether an environment has given the group's samples different openings. Each card then shows its own. */
const hasSeveralOpenings = (group) => group.samples.some((sample) => sample.opening);

/** Return the nodes of a sample's completion, or of all turns of its episode. */
const sampleBody = (sample, filters) => [
  sample.turns?.map((turn) => messageNode(turn, filters)) ?? messageBody(sample.completion, filters),
  laterImagesNode(sample),
];

/** Return the earlier branches of an agent's episode, each folded unless it has the text that is searched for. */
function forkNodes({ forks, lastOpening }, filters) {
  if (!forks) return null;
  const label = (index) => `Branch ${index + 1} of ${forks.length + 1}`;
  const nodes = forks.map((fork, index) => {
    const summary = el("summary", `${label(index)} (${pluralize(fork.tokens, "token")})`);
    const hasMatch = Boolean(filters.text) && branchTexts(fork).some((text) => containsText(text, filters.text));
    const node = el("details.fork", summary, openingNode(fork.opening, filters), sampleBody(fork, filters));
    return withProperties(node, { open: hasMatch });
  });
  return [...nodes, el("p.last-branch", label(forks.length)), lastOpening && openingNode(lastOpening, filters)];
}

/** Return the text that an agent has returned, if that is not its last reply. The reward functions have read it. */
const returnedNode = ({ returned }) =>
  returned != null && el("div.turn.given", el("small", "returned by the agent"), el("pre.text", returned));

const answerNode = (answer) => answer != null && el("p.answer", el("span.quiet", "Answer: "), el("bdi", answer));

function sampleCard(sample, group, filters) {
  const errorSummary = sample.error?.trim().split("\n").at(-1); // the last line of the traceback
  const card = el(
    "article.sample",
    isDemonstration(group) ? demonstrationHeader(sample) : sampleHeader(sample),
    forkNodes(sample, filters),
    hasSeveralOpenings(group) && openingNode(sample.opening ?? group.opening, filters),
    el("div.completion", sampleBody(sample, filters), returnedNode(sample)),
    sample.error && el("details.error", el("summary", errorSummary), el("pre", sample.error)),
    sampleFooter(sample, group),
  );
  if (sample.advantage > 0) card.classList.add("better");
  if (sample.advantage < 0) card.classList.add("worse");
  if (!passesFilters(group, sample, filters)) card.classList.add("dimmed");
  return card;
}

function sampleCards(group, filters) {
  const isShort = ({ completion, error }) =>
    completion && completion.thinking == null && completion.text.length <= MAX_COMPACT_CHARS && !error;
  const cards = sortSamples(group, filters).map((sample) => sampleCard(sample, group, filters));
  return el(group.samples.every(isShort) ? "div.cards.compact" : "div.cards", cards);
}
