from emacli.cli.main import main

main()
