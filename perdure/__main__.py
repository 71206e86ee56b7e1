from perdure.cli.app import main

main()
