"""`python -m ascendjax`, the same as the `ascendjax` command."""

from ascendjax._src.cli.app import main

if __name__ == "__main__":
    main()
