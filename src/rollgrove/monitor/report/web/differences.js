// The "Config differences" section of a comparison. differences.py finds them.

const runLabels = (runIndices) => el("div.run-labels", runIndices.map((index) => runLabel(runs[index])));

/** Return one value of a setting, next to the runs that have it. The parts in which it differs are marked. */
function differingValue({ runs: runIndices, pieces }) {
  const nodes = pieces.map(([text, isMarked]) => (isMarked ? el("mark", text) : text));
  return el("div.value", runLabels(runIndices), el("pre", nodes));
}

function differencesSection() {
  if (!differences) return null;
  const rows = differences.rows.map(({ name, values }) => [name, values.map(differingValue)]);
  const notes = differences.notes.map((note) => el("div.warning", runLabels(note.runs), el("p", note.text)));
  const nothingFound = notes.length ? "No setting differs." : "There are none.";
  const content = rows.length ? table(null, rows) : el("p.quiet", nothingFound);
  return section("differences", "Config differences", content, notes);
}
