"""In the installed package, this file is what `torchrun -m peekaboo train` runs."""

from peekaboo.extras.launcher import main

main()
