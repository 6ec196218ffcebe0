// Comparing two evaluations prompt by prompt, and the texts that say what the counts cover.
// changes.py defines the fields of a prompt and of an evaluation.

const CHANGE_KINDS = [
  { name: "learned", title: "learned", note: "from wrong to right", tone: "better" },
  { name: "lost", title: "lost", note: "from right to wrong", tone: "worse" },
  { name: "higher", title: "scored higher", note: "but not from wrong to right", tone: "better" },
  { name: "lower", title: "scored lower", note: "but not from right to wrong", tone: "worse" },
];

const evaluations = changes.evaluations.map((evaluation) => ({ ...evaluation, run: runs[evaluation.run] }));
const evaluationById = (id) => evaluations.find((evaluation) => evaluation.id === id);

const omittedEvaluationsNote =
  changes.numSaved > Math.max(1, evaluations.length) &&
  `"What was learned and lost" has ${evaluations.length} of the ${pluralize(changes.numSaved, "saved evaluation")}.`;

/** Return a name such as "step 20 (best)". In a comparison, it starts with the run. */
const evaluationName = ({ run, step }) => `${isComparison ? `${run.label}, ` : ""}step ${step}${stepRemark(run, step)}`;

function addPromptPreviews() {
  const prompts = changes.prompts.filter(({ opening }) => opening);
  const lastUserText = ({ opening: { messages } }) =>
    (messages.findLast(({ role }) => role === "user") ?? messages.at(-1)).text;
  const previews = previewsOf(prompts.map(lastUserText));
  for (const prompt of prompts) prompt.preview = previews.get(lastUserText(prompt));
}

addPromptPreviews();

/** Return a map from each prompt of an evaluation to its result. `filters` may name a `set` and a `task`. */
function resultsOf(evaluation, { set, task }) {
  const isIn = (prompt, isWanted) => prompt.sets.some((index) => isWanted(changes.sets[index]));
  const results = new Map();
  for (const [promptIndex, numSamples, numGraded, numCorrect, meanReward] of evaluation.results) {
    const prompt = changes.prompts[promptIndex];
    if (set && !isIn(prompt, (name) => name === set)) continue;
    if (task && !isIn(prompt, (name) => taskOfSet(name) === task)) continue;
    const examples = prompt.examples?.[evaluation.id];
    results.set(prompt, { evaluation, numSamples, numGraded, numCorrect, meanReward, examples });
  }
  return results;
}

// With exactly half of its samples correct, a prompt is neither right nor wrong.
const isRight = ({ numCorrect, numGraded }) => 2 * numCorrect > numGraded;
const isWrong = ({ numCorrect, numGraded }) => 2 * numCorrect < numGraded;

/**
 * Return the `kind` of a prompt's change, and its `size`. If `isGraded`, both evaluations say which samples are
 * correct, and the size is the change in their share. Otherwise it is the change in the mean reward.
 */
function compareResults(before, after) {
  const isGraded = before.numGraded > 0 && after.numGraded > 0;
  const scoreOf = (result) => (isGraded ? result.numCorrect / result.numGraded : result.meanReward);
  if (scoreOf(before) == null || scoreOf(after) == null) return { kind: "unscored" };

  const size = scoreOf(after) - scoreOf(before);
  let kind = "unchanged";
  if (isGraded && isWrong(before) && isRight(after)) kind = "learned";
  else if (isGraded && isRight(before) && isWrong(after)) kind = "lost";
  else if (size) kind = size > 0 ? "higher" : "lower";
  return { kind, size, isGraded };
}

/** Return an item for each prompt that both evaluations have, and the number of those that only one has. */
function compareEvaluations(from, to, filters) {
  const resultsBefore = resultsOf(from, filters);
  const resultsAfter = resultsOf(to, filters);
  const items = [];
  for (const [prompt, before] of resultsBefore) {
    const after = resultsAfter.get(prompt);
    if (after) items.push({ prompt, before, after, ...compareResults(before, after) });
  }
  return { from, to, items, numUnpaired: resultsBefore.size + resultsAfter.size - 2 * items.length };
}

/** Return a sentence that accounts for every prompt that is not among the changed ones. */
function countsNote({ items, numUnpaired }) {
  const unchanged = items.filter(({ kind }) => kind === "unchanged");
  const numRight = unchanged.filter(({ isGraded, after }) => isGraded && isRight(after)).length;
  const numWrong = unchanged.filter(({ isGraded, after }) => isGraded && isWrong(after)).length;
  const verdicts = numRight + numWrong ? ` (${formatCount(numRight)} right, ${formatCount(numWrong)} wrong)` : "";
  const numUnscored = items.filter(({ kind }) => kind === "unscored").length;
  const sentences = [
    `The counts cover ${pluralize(items.length - numUnscored, "prompt")}.`,
    unchanged.length > 0 && `Of these, ${formatCount(unchanged.length)} scored the same${verdicts}.`,
    numUnscored > 0 && `Left out: ${pluralize(numUnscored, "prompt")} whose reward failed or is missing on one side.`,
    numUnpaired > 0 && `Left out: ${pluralize(numUnpaired, "prompt")} that only one of the two evaluations has.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** Return why only some of the prompts of one kind are listed. */
function unlistedNote({ from, to }, numListed, numItems) {
  const isThinned = [from, to].some(({ numSavedRows, numRows }) => numSavedRows < numRows);
  const reason = isThinned
    ? "were not saved at both steps (log.rollout_mb), or did not fit into the report"
    : "did not fit into the report, and are in eval/";
  const counts = `${formatCount(numListed)} of these ${pluralize(numItems, "prompt")}`;
  return `The list has ${counts}. The completions of the others ${reason}. `;
}

/** Return the reasons why the counts may not be those of the whole eval set, or not the model's doing. */
function comparisonWarnings({ from, to }) {
  const warnings = [];
  const partial = distinct([from, to]).filter(({ numKnownRows, numRows }) => numKnownRows < numRows);
  if (partial.length) {
    const knownRows = (each) =>
      `${formatCount(each.numKnownRows)} of ${pluralize(each.numRows, "row")} at ${evaluationName(each)}`;
    warnings.push(
      `The counts cover only a part of the evaluation. The run folder has ${partial.map(knownRows).join(", and ")}. ` +
        "These are what log.rollout_mb has kept, and not a random sample.",
    );
  }
  if (from.testId !== to.testId) {
    warnings.push("These two evaluations differ in their data, reward or sampling, which can change a result too.");
  }
  return warnings;
}

/** Return the sentences that say what right and wrong mean for these two evaluations. */
function meaningNotes({ from, to, items }) {
  const notes = [];
  if (items.some(({ isGraded, before, after }) => isGraded && Math.max(before.numGraded, after.numGraded) > 1)) {
    notes.push("A prompt is right if more than half of its samples are correct, and wrong if fewer than half are.");
  }
  const inferredFrom = distinct([...from.inferredFrom, ...to.inferredFrom]);
  if (inferredFrom.length && items.some(({ isGraded }) => isGraded)) {
    notes.push(`A sample counts as correct if it got 1 from ${inferredFrom.join(" and ")}.`);
  }
  const numUngraded = items.filter(({ isGraded, kind }) => !isGraded && kind !== "unscored").length;
  if (numUngraded) {
    notes.push(
      `For ${pluralize(numUngraded, "prompt")}, the rewards don't say what is correct, so the mean reward is ` +
        "compared. A reward function can state correctness in a field acc.",
    );
  }
  return notes;
}
