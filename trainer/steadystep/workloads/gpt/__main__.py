"""Checks the flags and the data, then trains."""

import sys

from steadystep.workloads.gpt.corpus import read_corpus, split_corpus
from steadystep.workloads.gpt.options import InputError, parse_options


def main() -> int:
    try:
        options = parse_options(sys.argv[1:])
        split = split_corpus(read_corpus(options.data, options.text_field), options.context)
        # Only now: torch takes seconds to import, and a mistake should be reported at once.
        from steadystep.workloads.gpt.training import train

        train(options, split)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
