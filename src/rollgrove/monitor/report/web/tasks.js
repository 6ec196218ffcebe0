// The tasks of a mix. A task's metrics have the usual names, after `tasks/NAME/`.

const TASK_PREFIX = /^tasks\/[^/]+\//;
// In the list of metrics and in the view, this prefix stands for one metric of all tasks.
const ALL_TASKS_PREFIX = "tasks/*/";

const taskNames = distinct(runs.flatMap((run) => run.tasks.map(({ name }) => name)));

const taskStyle = (task) => lineStyle(taskNames.indexOf(task));
const taskMetric = (task, metric) => `tasks/${task}/${metric}`;
const withoutTask = (metric) => metric.replace(TASK_PREFIX, "");
const isEvalMetric = (metric) => withoutTask(metric).startsWith("eval/");

/** Show a run without tasks next to the task of a mix that has its data, under that task's name. */
function adoptTask(run, task) {
  const curves = Object.entries(run.curves).map(([metric, curve]) => [taskMetric(task, metric), curve]);
  const isOfTasks = ([metric]) => runs.some((other) => other.curves[metric]);
  Object.assign(run.curves, Object.fromEntries(curves.filter(isOfTasks)));
  run.tasks = [{ ...run, name: task, isSft: false, teacherKl: [] }]; // No other task has a training loss or a KL.
  for (const group of run.sampleSteps.flatMap((savedStep) => savedStep.groups)) group.task = task;
}

differences?.standsFor.forEach((task, runIndex) => task && adoptTask(runs[runIndex], task));

/** Return the task of an eval set, whose name in a mix is `TASK/SET`. */
const taskOfSet = (setName) => taskNames.find((task) => setName?.startsWith(`${task}/`));
