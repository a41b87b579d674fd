from rpnkit.cli import main

main()
