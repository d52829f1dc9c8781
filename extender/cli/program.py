"""What `dra-extender` and `python -m extender` run."""

from policy.compat import aliases


def run() -> None:
    """The commands are imported only once the former names have been turned off."""
    aliases.uninstall()
    from extender.cli.main import main

    main()
