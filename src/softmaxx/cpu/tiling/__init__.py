"""Cuts a call into tasks, and gives a kernel its view of the data in any layout."""
