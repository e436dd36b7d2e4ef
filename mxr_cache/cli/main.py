"""The command line: the checker, or one of the commands."""

import json
import signal
import sys
from contextlib import ExitStack, suppress

import platformdirs  # noqa: F401 (the script imports this module to learn whether every requirement is there)

from mxr_cache.check.checker import run_checker
from mxr_cache.cli.commands import clear, install_if_asked, list_entries, warm
from mxr_cache.cli.flags import COMMANDS, parse_command, parse_flags
from mxr_cache.cli.program import execute, prepare
from mxr_cache.cli.stats import stats
from mxr_cache.provider.advice import advise
from mxr_cache.system.errors import UserError, printable, say


def main(argv: list[str] | None = None) -> int:
    """Run the checker or a command with these arguments, or else the command line's. Returns the exit code."""
    return run(argv)


def run(argv: list[str] | None = None, download: bool = True) -> int:
    """`download` says whether a missing resnet50.onnx may be fetched."""
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"]:
        return run_program(argv[1:])
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with ExitStack() as undo:
        for ending in signal.Signals:  # after these, clean up as after Ctrl-C
            if ending.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(ending) == signal.SIG_DFL:
                with suppress(ValueError):  # only the main thread may
                    undo.callback(signal.signal, ending, signal.signal(ending, signal.default_int_handler))
        try:
            if argv and argv[0] in COMMANDS:
                return run_command(argv[0], argv[1:])
            flags = parse_flags(argv)
        except UserError as error:
            say(f"error: {error}")
            return 2
        flags.download = download
        return run_checker(flags)


def run_program(argv: list[str]) -> int:
    """The streams and the signals are the program's, and so is any exception."""
    try:
        flags = parse_command("run", argv)
        install_if_asked(flags)
        program = prepare(flags)
    except UserError as error:
        say(f"error: {error}")
        return 2
    execute(program)
    return 0


def run_command(command: str, argv: list[str]) -> int:
    flags = parse_command(command, argv)
    try:
        report = {"stats": stats, "list": list_entries, "clear": clear, "warm": warm}[command](flags)
        print(json.dumps(report.data, indent=2) if flags.json else "\n".join(map(printable, report.lines)), flush=True)
    except KeyboardInterrupt:
        say("error: Interrupted.")
        return 130
    except Exception as error:  # onnxruntime's errors have no common base
        message = str(error) if isinstance(error, UserError) else advise(f"{type(error).__name__}: {error}")
        if flags.json:
            print(json.dumps({"error": message}))
        raise UserError(message) from None
    return 0
