from onsave.cli import main

main()
