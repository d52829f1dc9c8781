"""One JSON object a line on standard error. Encoding keeps users' text from forging lines or escapes."""

import logging
import sys

import structlog


def configure(level: str) -> None:
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        [*stamps, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    libraries = logging.StreamHandler(sys.stderr)
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=stamps))
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
