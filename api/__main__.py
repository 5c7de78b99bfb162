from stratagemm.frontends.cli.commands import main

main()
