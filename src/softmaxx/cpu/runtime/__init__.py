"""Runs a plan: the ways in from Python and XLA, the thread pool, and the workspaces."""
