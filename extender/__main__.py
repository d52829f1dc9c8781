from extender.cli.program import run

run()
