from rollgrove.cli import main

main()
