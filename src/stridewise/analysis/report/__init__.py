"""The report is one HTML page. These modules build its content, and `assets/` has its HTML, CSS and script.

Charts are drawn by uPlot 1.6.32 (MIT licence), which is unmodified in `assets/vendor/` and keeps the page small. The
tests drive the page in Chromium, and in no other browser.
"""
