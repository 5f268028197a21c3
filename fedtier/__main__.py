"""`python -m fedtier` is the `fedtier` command."""

from fedtier.cli.main import main

main()
