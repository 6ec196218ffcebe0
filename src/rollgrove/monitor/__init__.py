"""How a run shows its progress: the console, the run folder's logs, trackers and the HTML report."""
