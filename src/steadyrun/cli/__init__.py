"""The `steadyrun` command. Each command's module has `configure(parser)` and `execute(args)`."""
