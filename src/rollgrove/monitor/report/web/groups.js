// The groups of all runs, and the texts that describe one. groups.py and samples.py define their fields.

// A shared start that is shorter than this is part of the question, and not a template.
const MIN_TEMPLATE_CHARS = 30;
// A start counts as a template if a fifth of the prompts share it, or this many.
const MAX_PROMPTS_FOR_TEMPLATE = 20;
const PREVIEW_CONTEXT_CHARS = 26;
const PREVIEW_CHARS = 240;
const THINNING_RULE = "The worst, the best and the failed are kept first.";

// Newest first. `savedStep` has the counts of the group's step, and `id` names the group in the URL.
const groups = runs.flatMap((run, runIndex) =>
  run.sampleSteps.flatMap((savedStep) =>
    savedStep.groups.map((group) => ({
      ...group,
      run,
      savedStep,
      kind: savedStep.kind,
      step: savedStep.step,
      id: [runIndex, savedStep.kind, savedStep.step, group.index].join("-"),
      prompt: group.prompt ?? group.opening.messages.at(-1).text,
    })),
  ),
);
groups.sort((a, b) => b.step - a.step);

// SFT and distillation may have no rewards at all. The page then does not speak of any.
const hasRewards = someRunTrainsOnRewards || groups.some((group) => group.meanReward != null || group.numFailed);

/** Return whether a group is a row of SFT's data, and not something that the model has sampled. */
const isDemonstration = ({ run, kind }) => run.isSft && kind === "training";

/** Return the rewards of the samples that have one. */
const rewardsOf = (samples) => samples.flatMap(({ reward }) => reward ?? []);

const stepLabel = ({ kind, step }) => `${kind === "training" ? "step" : "eval"} ${step}`;
const stepTitle = ({ run, kind, step }) =>
  `${kind === "training" ? "Step" : "Evaluation at step"} ${step}${stepRemark(run, step)}`;

// Training and evaluation groups can be the same prompt, because TTRL evaluates on the rows that it trains on.
const isSamePrompt = (a, b) =>
  a.task === b.task && a.row === b.row && a.prompt === b.prompt && hasSameImages(a, b);
// An agent may send other images in each episode, but within one dataset the row number is enough.
const hasSameImages = (a, b) => a.dataset === b.dataset || imageDigests(a.opening) === imageDigests(b.opening);

/** Return how many of a step's groups the report has, such as "21 of 32 groups". */
function groupCount({ groups: shown, numGroups, numSaved }) {
  if (numGroups == null) return `${formatCount(shown.length)} of ${pluralize(numSaved, "saved group")}`;
  return `${formatCount(shown.length)} of ${pluralize(numGroups, "group")}`;
}

/** Return sentences that say where a step's other groups are. */
function thinningNotes({ groups: shown, numGroups, numSaved, numResampled, isVersion1 }) {
  const wasCutInFolder = numSaved < numGroups;
  const notes = [];
  if (wasCutInFolder && isVersion1) {
    notes.push(`Only the first ${numSaved} were saved (log.rollout_mb), so the worst and the best may be missing.`);
  } else if (wasCutInFolder || shown.length < numSaved) {
    if (hasRewards) notes.push(THINNING_RULE);
    if (wasCutInFolder) notes.push(`log.rollout_mb let the run save ${numSaved}.`);
  }
  if (shown.length < numSaved) notes.push(`The run folder has ${numSaved - shown.length} more.`);
  if (numResampled) notes.push(`Dynamic sampling dropped ${numResampled} more, which were not saved.`);
  return notes;
}

function commonPrefixLength(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/** Return the text from shortly before `start`, beginning at a sentence or else at a word, if one is near. */
function previewFrom(text, start) {
  if (start < MIN_TEMPLATE_CHARS) return text.slice(0, PREVIEW_CHARS);
  const contextStart = start - PREVIEW_CONTEXT_CHARS;
  const context = text.slice(contextStart, start);
  const skipped = context.match(/^.*(\n|[.:?!] )/s) ?? context.match(/^\S*\s/) ?? [""];
  const previewStart = contextStart + skipped[0].length;
  return `…${text.slice(previewStart, previewStart + PREVIEW_CHARS)}`;
}

/** Return a map from each text to its preview, which skips a start that many of the texts share. */
function previewsOf(texts) {
  // In sorted order, the texts with a common start are neighbours, and the two ends of a stretch share the least.
  const sorted = distinct(texts).sort();
  const distance = Math.min(MAX_PROMPTS_FOR_TEMPLATE, Math.ceil(sorted.length / 5));
  const sharedInStretch = sorted.slice(distance).map((text, index) => commonPrefixLength(sorted[index], text));
  const entries = sorted.map((text, index) => {
    const stretchesWithText = sharedInStretch.slice(Math.max(0, index - distance), index + 1);
    return [text, previewFrom(text, Math.max(0, ...stretchesWithText))];
  });
  return new Map(entries);
}

/** Give each group a `preview`, from its last user message. If all are alike, the earlier messages count too. */
function addPreviews() {
  // An agent's messages may begin with a summary, so its groups show the row's prompt.
  const lastUserText = ({ opening, prompt, byAgent }) =>
    byAgent ? prompt : (opening.messages.findLast(({ role }) => role === "user")?.text ?? prompt);
  const allTexts = ({ opening, prompt, byAgent }) =>
    byAgent ? prompt : opening.messages.map(({ text }) => text).join("\n");
  const differs = (textOf) => distinct(groups.map(textOf)).length > 1;
  const onlyEarlierDiffer = !differs(lastUserText) && differs(allTexts);
  const texts = groups.map(onlyEarlierDiffer ? allTexts : lastUserText);
  const previews = previewsOf(texts);
  groups.forEach((group, index) => {
    group.preview = previews.get(texts[index]);
  });
}

addPreviews();
