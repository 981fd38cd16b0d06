from fewfed.deploy.cli.main import main

main()
