import sys

from rollgrove.compat.verl.command import main

main(sys.argv[1:])
