"""`python -m kvreplay`."""

from kvreplay.cli.app import program

if __name__ == "__main__":
    program()
