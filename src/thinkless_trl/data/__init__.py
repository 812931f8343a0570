"""Read problems and traces, build pairs, and make the built-in task."""
