from svdstack.cli.main import main

main()
