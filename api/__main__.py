from stratagemm.frontends.cli import main

main()
