"""The program: `dra-extender`, or `python -m extender`."""

from policy.compat import aliases


def run() -> None:
    aliases.uninstall()
    from extender.cli.main import main

    main()


if __name__ == "__main__":
    run()
