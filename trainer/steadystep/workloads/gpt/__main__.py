"""Checks the flags and the data, then trains."""

import signal
import sys
from importlib.util import find_spec

from steadystep.workloads.gpt.corpus.finding import find_corpus
from steadystep.workloads.gpt.corpus.packing import BYTES
from steadystep.workloads.gpt.corpus.split import split_corpus, try_some_files
from steadystep.workloads.gpt.options import InputError, Options, parse_options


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
    split = split_corpus(find_corpus(options.data, options.text_field), BYTES, options.context)
    # Only now: torch takes seconds to import, and a mistake should be reported at once.
    from steadystep.workloads.gpt.training import train_from_scratch

    train_from_scratch(options, split)


def _fine_tune(options: Options) -> None:
    corpus = find_corpus(options.data, options.text_field)
    try_some_files(corpus)
    if find_spec("transformers") is None:
        raise InputError("--model needs transformers: install the extra 'steadystep[transformers]'")
    from steadystep.workloads.gpt.pretrained import fine_tune

    fine_tune(options, corpus)


if __name__ == "__main__":
    sys.exit(main())
