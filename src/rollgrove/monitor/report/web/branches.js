// Runs that began with `train --from`: the steps that they have inherited. branches.py defines a run's `parent`.

const INHERITED_OPACITY = "40%";

const forkStep = (run) => run.parent?.step ?? -1;
const isInherited = (run, step) => step <= forkStep(run);

/** Return what is special about a step of a run, such as " (inherited)", or "" if nothing is. */
function stepRemark(run, step) {
  const remarks = [isInherited(run, step) && "inherited", run.best?.step === step && "best"].filter(Boolean);
  return remarks.length ? ` (${remarks.join(", ")})` : "";
}

/** Return the sentences that name a branch's parent, or null if the run is not a branch. */
function parentNote(run) {
  if (!run.parent) return null;
  const { name, path, step, run: parentIndex } = run.parent;
  const isParentShown = parentIndex != null;
  const absence = ` The parent was in ${path}, and is not in this report. Paler lines show the inherited steps.`;
  return el(
    "p.parent",
    isComparison ? runLabel(run) : "This run",
    " is a branch of ",
    isParentShown ? runLabel(runs[parentIndex]) : el("b", name),
    `, from step ${step}.`,
    !isParentShown && el("span.quiet", absence),
  );
}

/**
 * Return the parts of a curve that a run draws: its own steps, and any inherited ones that no other run draws.
 * Each part starts at the last point before it, so that the lines meet. Smoothing continues from `earlierValues`.
 */
function splitAtFork(run, metric, curve) {
  const numPointsUpTo = (lastStep) => curve.steps.findLastIndex((step) => step <= lastStep) + 1;
  function part(start, end, style) {
    if (end <= start) return [];
    const first = Math.max(0, start - 1);
    return {
      ...curve,
      ...style,
      steps: curve.steps.slice(first, end),
      values: curve.values.slice(first, end),
      earlierValues: curve.values.slice(0, first),
      errors: new Map([...curve.errors].filter(([step]) => step >= curve.steps[start])),
      startsOnOtherLine: start > 0,
    };
  }
  const lastShared = isEvalMetric(metric) ? run.parent?.lastSharedEvaluation : run.parent?.lastSharedStep;
  const numShared = numPointsUpTo(lastShared ?? -1);
  const numInherited = numPointsUpTo(forkStep(run));
  const pale = { colour: withOpacity(curve.colour, INHERITED_OPACITY), remarks: ["inherited", ...curve.remarks] };
  return [part(numShared, numInherited, pale), part(numInherited, curve.steps.length, {})].flat();
}
