"""PyInstaller finds this folder through the package's entry points."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
