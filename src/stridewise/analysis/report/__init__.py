"""The report: what its page holds, and the page itself, whose HTML, CSS and script are in `assets/`."""
