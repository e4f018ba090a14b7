"""Where the `rampgate` command starts. It imports next to nothing before it is ready for Ctrl-C."""

import os
import signal


def main() -> None:
    # There is nothing to clean up yet, and a KeyboardInterrupt would print the imports' traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A container's first process gets no signal that it does not handle. A pod that is stopped as
    # it starts would run on for its whole grace period.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

    from rampgate.logs import open_standard_streams

    open_standard_streams()

    from rampgate.cli.process import prepare

    prepare()

    from rampgate.cli.main import main as run_command

    try:
        signal.signal(signal.SIGINT, handler)
        run_command()
    except BaseException as error:
        if _was_interrupted(error):
            raise SystemExit(128 + signal.SIGINT) from None
        raise


def _was_interrupted(error: BaseException | None) -> bool:
    """A library that is interrupted as it loads may raise an error of its own."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


if __name__ == "__main__":
    main()
