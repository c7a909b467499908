"""`python -m clapboard.nodes.console` runs the console node."""

from clapboard.nodes.console.node import main

main()
