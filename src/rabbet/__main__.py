"""`python -m rabbet` is the `rabbet` command."""

from rabbet.cli import main

if __name__ == "__main__":
    main()
