"""A backend for each kind of array. Each implements base.Backend, and runs any Op without knowing it by name."""
