"""The `softmaxx` command."""

from softmaxx.cli.arguments import main

__all__ = ["main"]
