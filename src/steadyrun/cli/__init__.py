"""The `steadyrun` command.

Each command's module has `execute(args)`, and either `configure(parser)` or, if its flags depend
on a recipe, `parse(parser, words)`.
"""
