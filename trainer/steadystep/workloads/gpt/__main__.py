"""Checks the flags and the data, then trains."""

import signal
import sys
from importlib.util import find_spec

from steadystep.workloads.gpt.corpus.chats import find_chats
from steadystep.workloads.gpt.corpus.finding import find_corpus
from steadystep.workloads.gpt.corpus.packing import BYTES
from steadystep.workloads.gpt.corpus.split import split_corpus, try_some_files
from steadystep.workloads.gpt.options import CHAT_CONTEXT, InputError, Options, parse_options


def main() -> int:
    signal.signal(signal.SIGINT, _stop_in_good_order)
    try:
        options = parse_options(sys.argv[1:])
        (_fine_tune if options.model else _train_from_scratch)(options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _stop_in_good_order(*_: object) -> None:
    """On SIGTERM the library finishes its step and saves it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _train_from_scratch(options: Options) -> None:
    try:
        split = split_corpus(find_corpus(options.data, options.text_field), BYTES, options.context)
    except InputError:
        if find_chats(options.data, options.text_field):
            raise InputError("--data holds chats, which need --model: a pretrained one with a chat template") from None
        raise
    # Only now: torch takes seconds to import, and a mistake should be reported at once.
    from steadystep.workloads.gpt.training import train_from_scratch

    train_from_scratch(options, split)


def _fine_tune(options: Options) -> None:
    chats = None
    try:  # text first: records that have both have always been read as text
        corpus = find_corpus(options.data, options.text_field)
        try_some_files(corpus)
    except InputError:
        if not (chats := find_chats(options.data, options.text_field)):
            raise
        corpus, options = chats, parse_options(sys.argv[1:], CHAT_CONTEXT)
    for flag, given, package in (("--model", options.model, "transformers"), ("--lora", options.lora, "peft")):
        if given and find_spec(package) is None:
            raise InputError(f"{flag} needs {package}: install the extra 'steadystep[transformers]'")
    from steadystep.workloads.gpt.pretrained import fine_tune

    fine_tune(options, corpus, of_chats=chats is not None)


if __name__ == "__main__":
    sys.exit(main())
