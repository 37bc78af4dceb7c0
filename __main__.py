"""Installed, this folder is the package `peekaboo`, and this file is `torchrun -m peekaboo train`."""

from peekaboo.extras.launcher import main

main()
