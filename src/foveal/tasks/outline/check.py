"""`foveal check outline`."""

import functools

from foveal.tasks.labelled import check as labelled

check = functools.partial(labelled.check, need_objects=True, by_class=False)
