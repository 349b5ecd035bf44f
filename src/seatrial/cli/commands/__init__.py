"""The commands, in groups. Each module has a `commands` object, which `cli/app.py` adds to the program."""
