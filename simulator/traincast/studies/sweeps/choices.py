"""Settings that a search chose, laid over a case."""

from collections.abc import Mapping

from traincast.config.settings import checked
from traincast.predict.case import Case

Choices = Mapping[str, bool | int | float | str]  # as `--set` takes them


def with_choices(case: Case, choices: Choices) -> Case:
    return case.changed(**checked(choices).stated)
