"""The one rule for what the user's code is, and the one walk of what a value refers to."""

import collections
import functools
import json
import logging
import weakref

import numpy as np
import pytest

import sparktrain as st
from sparktrain._util import user_code


class Target:
    pass


TARGET = Target()


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


class UsesTheGlobal:
    def run(self):
        return [TARGET for _ in range(2)]


def closing_over(value):
    return lambda: value


@pytest.mark.parametrize("module", [json, np, st])
def test_libraries_are_not_the_users_by_file_or_by_name(module):
    assert not user_code.is_users_file(module.__file__)
    assert not user_code.is_users_module(module.__name__)


def test_scripts_and_notebooks_are_the_users():
    assert all(map(user_code.is_users_file, [__file__, "<stdin>", "/home/ada/pyspark/job.py"]))
    assert all(map(user_code.is_users_module, [__name__, "__main__", None]))


HOLDERS = {
    "closure": closing_over(TARGET),
    "default": lambda held=TARGET: held,
    "global of an inner function": lambda: lambda: TARGET,
    "method of its class": UsesTheGlobal(),
    "partial": functools.partial(print, end=TARGET),
    "key": {TARGET: 1},
    "slot": Slotted(collections.deque([TARGET])),
    "weak reference": weakref.ref(TARGET),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_an_object_is_reached_however_it_is_held(holder):
    assert user_code.reaches(holder, {id(TARGET)})
    assert not user_code.reaches(holder, {id(HOLDERS)})


def test_modules_and_loggers_lead_nowhere(monkeypatch):
    logger = logging.getLogger(__name__)
    for holder in (json, logger):
        monkeypatch.setattr(holder, "held", TARGET, raising=False)
    assert not user_code.reaches(closing_over([json, logger]), {id(TARGET)})
