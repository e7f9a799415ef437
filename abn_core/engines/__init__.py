"""Runs one exported graph: named arrays in, named arrays out."""

from collections.abc import Callable

from abn_core.stages import Arrays

Engine = Callable[[Arrays], Arrays]
