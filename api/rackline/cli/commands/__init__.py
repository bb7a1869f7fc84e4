"""The CLI's command groups. Each module defines a Typer named `commands`.

`rackline --help` imports all of them, so they use `lazy import` for slow imports.
"""
