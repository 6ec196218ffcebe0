"""The HTML report of one or more run folders, as a single file.

The Python modules collect the data, and the scripts in web/ draw it in the browser. uplot/ is an unmodified copy of the
chart library uPlot 1.6.32, under its own licence.
"""
