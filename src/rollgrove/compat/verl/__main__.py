"""`python -m rollgrove.compat.verl`: a replacement for `python -m verl.trainer.main_ppo`."""

import sys

from rollgrove.compat.verl.command import main

main(sys.argv[1:])
