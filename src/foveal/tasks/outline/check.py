"""`foveal check outline`."""

import functools

from foveal.tasks.dense import check as dense

check = functools.partial(dense.check, need_objects=True, by_class=False)
