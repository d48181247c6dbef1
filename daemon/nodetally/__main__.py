"""The entry point, and `python -m nodetally`."""

from nodetally.imports import without_collection


def main() -> None:
    """Run a command."""
    with without_collection():
        from nodetally.cli import app

    app(prog_name="nodetally")


if __name__ == "__main__":
    main()
