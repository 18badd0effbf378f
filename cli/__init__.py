"""The `secure-dbfed` command. Each file parses options, calls the library and prints."""
