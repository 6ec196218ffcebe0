"""Run folders as one HTML file. uplot/ is the chart library uPlot 1.6.32, as published, under its own licence."""
