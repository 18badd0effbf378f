from secure_dbfed.cli.main import main

main()
