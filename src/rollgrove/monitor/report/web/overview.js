// The top of the page: what ended each run, and its headline figures. outcome.py and figures.py define the data.

const STATUS_TEXTS = {
  running: "In progress",
  killed: "Killed",
  failed: "Failed",
  interrupted: "Interrupted",
  callback: "Stopped by a callback",
  finished: "Finished",
};
const KILLED_EXPLANATION =
  "The run is not active, and it saved no cause. Usually the system has killed it for lack of memory, a job's time " +
  "limit was reached, or the machine went down. A copy of an active run's folder looks the same.";

function statusText({ outcome }) {
  return outcome.signal ? `Stopped by ${outcome.signal}` : STATUS_TEXTS[outcome.status];
}

/** Return where a run ended, such as "at step 7, while sampling". */
function stopPosition({ outcome, step: lastLoggedStep }) {
  if (outcome.step == null) return lastLoggedStep ? `after step ${lastLoggedStep}` : "before step 1 was finished";
  const step = outcome.step ? `at step ${outcome.step}` : "before step 1";
  return outcome.phase ? `${step}, while ${outcome.phase}` : step;
}

function resumeAdvice({ checkpointStep, howToResume }) {
  if (checkpointStep == null) return "There is no checkpoint to resume from.";
  const instruction = howToResume ?? "start the run again with the same output";
  return `There is a checkpoint of step ${checkpointStep}. To resume, ${instruction}.`;
}

/** Return a card that says why a run ended early, or null if it did not. */
function outcomeCard(run) {
  const { outcome } = run;
  if (!["killed", "failed", "interrupted"].includes(outcome.status)) return null;
  let missingCause = null;
  if (outcome.status === "killed") missingCause = KILLED_EXPLANATION;
  else if (!outcome.error && !outcome.signal) missingCause = "An older rollgrove ran it, which did not save the cause.";

  const folded = (title, text) => text && el("details", el("summary", title), el("pre", text));
  return el(
    `div.outcome.${outcome.status}`,
    el("p.headline", isComparison && [runLabel(run), ": "], `${statusText(run)} ${stopPosition(run)}`),
    outcome.error && el("pre.cause", outcome.error),
    missingCause && el("p", missingCause),
    el("p.resume", resumeAdvice(outcome)),
    outcome.checkpointDamage && el("p.damage", el("b", "Can't be used: "), outcome.checkpointDamage),
    folded("Traceback", outcome.traceback),
    folded("The end of logs/rollgrove.log", outcome.logTail),
  );
}

const stepSpan = (first, last) => (first === last ? `step ${first}` : `steps ${first}–${last}`);
const totalSeconds = (run) => sum(run.time.map(([, seconds]) => seconds));

/** Return a number with a caption that says what it was measured on. */
const figure = (value, caption) => el("span.figure", el("b", value), caption && el("small", caption));

/** Return the steps that a run has trained itself, such as "steps 3–6", or null if there are none. */
function ownSteps(run) {
  const first = (run.parent?.step ?? 0) + 1;
  return run.step >= first ? stepSpan(first, run.step) : null;
}

function stepsFigure(run) {
  const caption = run.parent && `${formatCount(run.parent.step)} of them inherited`;
  return figure(`${formatNumber(Math.max(run.step, forkStep(run)), 9)} of ${formatNumber(run.steps, 9)}`, caption);
}

function scoreFigure(run, { value, error, firstStep, lastStep }) {
  const standardError = error != null && el("i", ` ±${formatNumber(error, 2)}`);
  const caption = [stepSpan(firstStep, lastStep), isInherited(run, lastStep) && ", inherited"];
  return figure([formatNumber(value), standardError], caption);
}

/** Return the scores in order, with an arrow between them. */
function scoreFigures(run, scores) {
  if (!scores.length) return figure(formatNumber(null));
  return el("span.change", scores.map((score, index) => [index > 0 && el("b", "→"), scoreFigure(run, score)]));
}

function evaluationFigures(run, scores) {
  const lastEvaluated = scores.at(-1)?.lastStep;
  const warning = lastEvaluated < run.step && el("small.stale", `Not evaluated after step ${lastEvaluated}`);
  return [scoreFigures(run, scores), warning];
}

function rewardFigures(run, scores) {
  const isBiased = run.hasCurriculum && scores.length > 0;
  return [scoreFigures(run, scores), isBiased && el("small.stale", "Biased by the curriculum")];
}

/** Return what the best step was selected on. The best of many noisy scores is likely to be too good. */
function selectionCaveat({ metric }) {
  return `Selected on this ${isEvalMetric(metric) ? "evaluation set" : "metric"}, so it is optimistic`;
}

function bestFigure(run) {
  if (!run.best) return figure(formatNumber(null));
  const { step, metric, value } = run.best;
  const score = `${metric} ${formatNumber(value)}${isInherited(run, step) ? ", inherited" : ""}`;
  return [figure(formatCount(step)), el("small.best", `${score}. ${selectionCaveat(run.best)}.`)];
}

// The scores of a run or of a task. `of` picks one from its figures. A score that no run has is left out, but RL always
// shows those with `isRL`. The loss of an RL step says nothing about the model's progress, so only SFT's is shown.
const SCORES = [
  { title: "Training loss", of: (figures) => (figures.isSft ? figures.trainingLosses : []), format: scoreFigures },
  { title: "Held-out loss", of: (figures) => figures.evalLosses, format: evaluationFigures },
  { title: "KL from the teacher", of: (figures) => figures.teacherKl, format: scoreFigures },
  { title: "Mean training reward", of: (figures) => figures.trainingRewards, format: rewardFigures, isRL: true },
  { title: "Evaluation reward", of: (figures) => figures.evalRewards, format: evaluationFigures, isRL: true },
];
// A task whose groups all have equal rewards learns nothing.
const TASK_SCORES = [
  ...SCORES,
  { title: "Zero-variance groups", of: (figures) => figures.zeroVariance, format: scoreFigures },
];

const isKnownIn = (allFigures, score) => allFigures.some((figures) => score.of(figures).length > 0);
const someRunTrainsOnRewards = runs.some((run) => run.trainsOnRewards);
const runScores = SCORES.filter((score) => isKnownIn(runs, score) || (score.isRL && someRunTrainsOnRewards));

// SFT generates no tokens in its steps, so its figure counts those that it has trained on.
const isOnlySft = runs.every((run) => run.isSft);

function tokensFigure(run) {
  const caption = run.isSft && !isOnlySft ? "trained on, not generated" : ownSteps(run);
  return figure(formatNumber(run.tokens), caption);
}

const FIGURES = {
  Steps: stepsFigure,
  ...Object.fromEntries(runScores.map(({ title, of, format }) => [title, (run) => format(run, of(run))])),
  ...(runs.some((run) => run.best) && { "Best step": bestFigure }),
  [isOnlySft ? "Tokens trained" : "Tokens generated"]: tokensFigure,
  Time: (run) => figure(formatDuration(totalSeconds(run)), ownSteps(run)),
};

/** Return a table with the scores of each task, or null if there are no tasks. A comparison has a row for each run. */
function taskOverview() {
  if (!taskNames.length) return null;
  const allTasks = runs.flatMap((run) => run.tasks.map((task) => ({ ...task, run })));
  const scores = TASK_SCORES.filter((score) => isKnownIn(allTasks, score));
  function row(task) {
    const { run, name, prompts } = task;
    const share = run.prompts > 0 && `${formatNumber((100 * prompts) / run.prompts)}% of all`;
    const cells = scores.map(({ of, format }) => format(run, of(task)));
    const label = isComparison ? [name, el("div", runLabel(run))] : [swatch(taskStyle(name).colour), name];
    return [label, figure(formatCount(prompts), share), ...cells];
  }
  const rows = taskNames.flatMap((name) => allTasks.filter((task) => task.name === name).map(row));
  return el("div.overview.tasks", table(["Task", "Prompts drawn", ...scores.map(({ title }) => title)], rows));
}

function overview() {
  if (isComparison) {
    const figuresOf = (run) => Object.values(FIGURES).map((format) => format(run));
    const rows = runs.map((run) => [runLabel(run), statusText(run), ...figuresOf(run)]);
    return el("div.overview", table(["Run", "Status", ...Object.keys(FIGURES)], rows));
  }
  const tiles = Object.entries(FIGURES).map(([name, format]) => el("div", el("dt", name), el("dd", format(runs[0]))));
  return el("dl.tiles", tiles);
}
