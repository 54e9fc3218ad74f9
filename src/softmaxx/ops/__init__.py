"""The public functions, a folder a family. Each stands with its Op, its formula and its derivative."""
