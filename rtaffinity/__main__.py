from rtaffinity.cli.main import main

main()
