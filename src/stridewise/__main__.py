from stridewise.cli.main import main

main()
