"""The `seatrial` command. It imports nothing heavy until a command needs it."""

from seatrial.cli.app import main

__all__ = ["main"]
