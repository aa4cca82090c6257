from onsave.cli.app import main

main()
