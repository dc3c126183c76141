"""The tutor as a program, which the annotator's server starts."""

import sys

from foveal.base.process import collect_garbage_rarely

if __name__ == "__main__":
    collect_garbage_rarely()
    from foveal.annotate.tutor import main

    main(*sys.argv[1:])
