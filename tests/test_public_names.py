from importlib.metadata import version

import foveal


def test_every_public_name_can_be_imported():
    assert {"train", "load", "Model", "Trainer", "UsageError"} <= set(foveal.__all__)
    for name in foveal.__all__:
        assert getattr(foveal, name).__name__ == name


def test_the_version_is_that_of_the_installed_package():
    assert foveal.__version__ == version("foveal")
