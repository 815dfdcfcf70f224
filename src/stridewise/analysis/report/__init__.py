"""The report is one HTML page. These modules build its content, and `assets/` has its HTML, CSS and script."""
