// One changed prompt: its row in the list, and its two completions side by side.

/** Return a prompt's result in a few characters, such as "right", "3/8" or "0.25". */
function resultLabel({ numSamples, numGraded, numCorrect, meanReward }, isGraded) {
  if (!isGraded) return formatNumber(meanReward);
  if (numSamples === 1) return numCorrect ? "right" : "wrong";
  return `${numCorrect}/${numGraded}`;
}

function changeButton({ prompt, before, after, isGraded }) {
  const results = `${resultLabel(before, isGraded)} → ${resultLabel(after, isGraded)}`;
  const setName = changes.sets.length > 1 && el("small.set-name", after.examples[0].dataset);
  const preview = [previewImageNode(prompt.opening), el("span.question", prompt.preview)];
  return el("button.changed", preview, setName, el("b", results));
}

/** Return how a prompt did on one side, and which of its samples is shown. Return null if the card says it all. */
function sideSummary({ result: { numSamples, numGraded, numCorrect, meanReward }, sample, showsBest }, isGraded) {
  if (!isGraded) {
    const mean = `Mean reward ${formatNumber(meanReward)} in ${pluralize(numSamples, "sample")}.`;
    return numSamples > 1 ? `${mean} This is the ${showsBest ? "best" : "worst"} saved one.` : null;
  }
  if (numSamples === 1) return sample.isCorrect ? "Correct" : "Wrong";
  const verdict = `This one is ${sample.isCorrect ? "correct" : "wrong"}.`;
  const withoutScore = numGraded < numSamples ? `, and ${numSamples - numGraded} more without a score` : "";
  return `${numCorrect} of ${pluralize(numGraded, "sample")} correct${withoutScore}. ${verdict}`;
}

const questionNodes = (opening, filters) => [openingNode(opening, filters), answerNode(opening.answer)];

/** Return the card of one side. `opening` is null if the two sides have the same, which is then shown above them. */
function sideCard(side, isGraded, opening, filters) {
  const { result, sample, showsBest } = side;
  const { run, step } = result.evaluation;
  const summary = sideSummary(side, isGraded);
  const header = sampleHeader(sample);
  header.append(el("span", `${sample.dataset}, row_index ${sample.row}`));
  const card = el(
    "article.side",
    el("h3", isComparison && [runLabel(run), " · "], `Step ${step}${stepRemark(run, step)}`),
    summary && el("p.result", summary),
    header,
    opening && questionNodes(opening, filters),
    el("div.example", forkNodes(sample, filters), sampleBody(sample, filters), returnedNode(sample)),
    sampleFooter(sample, {}),
  );
  card.classList.add((isGraded ? sample.isCorrect : showsBest) ? "better" : "worse");
  return card;
}

/** Return the prompt, and below it the worst sample of its worse side next to the best sample of its better side. */
function changeNodes({ prompt, before, after, size, isGraded }, filters) {
  const side = (result, showsBest) => ({ result, showsBest, sample: result.examples.at(showsBest ? -1 : 0) });
  const sides = [side(before, size < 0), side(after, size > 0)];
  const openings = sides.map(({ sample }) => sample.opening ?? prompt.opening);
  const isOpeningShared = JSON.stringify(openings[0]) === JSON.stringify(openings[1]);
  const cards = sides.map((each, index) => sideCard(each, isGraded, isOpeningShared ? null : openings[index], filters));
  return [isOpeningShared && questionNodes(openings[0], filters), el("div.sides", cards)].flat().filter(Boolean);
}
