"""`foveal check instances`."""

import functools

from foveal.tasks.labelled import check as labelled

check = functools.partial(labelled.check, need_objects=True)
