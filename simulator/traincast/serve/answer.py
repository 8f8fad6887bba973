"""A question's answer, through the same door as `predict`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from traincast.config.settings import Settings
from traincast.errors import InputWarning
from traincast.files.schema import validate
from traincast.network.load import topology_document
from traincast.predict.case import Case
from traincast.predict.request import Row
from traincast.serve.question import ControlError, Question
from traincast.studies.comparison import Compared, Predicted, compare

CURVE = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)  # sizes, over the one that was asked for


@dataclass(frozen=True)
class Reply:
    question: Question
    found: Compared  # of one row
    faults: Mapping[str, str] = field(default_factory=dict)  # of controls that it does without

    @property
    def predicted(self) -> Predicted:
        return self.found.ran[0]

    @property
    def row(self) -> Row:
        return self.predicted.row

    @property
    def case(self) -> Case:
        return self.predicted.request.case


@lru_cache(maxsize=256)
def answered(question: Question) -> Reply:
    """Raises ControlError. A length of training that is refused leaves the rest of the answer standing."""
    try:
        return _answered(question)
    except ControlError as refusal:
        if refusal.key != "tokens" or "tokens" not in question.typed:
            raise
        return replace(answered(question.changed(tokens="")), faults={"tokens": str(refusal)})


def _answered(question: Question) -> Reply:
    with question.read("model"):
        model = question.model
    with question.read("topology"):
        topology = topology_document(question.required("topology"), question.folder)
    with question.read() as caught:
        values = question.values
        size = replace(values, data={"nodes": values.data.pop("nodes", None)})
        nodes = [validate(Settings, size).nodes] if size.data["nodes"] is not None else None
        found = compare(
            [model], [topology], nodes, values, files=question.paths("from"), measured=question.paths("measured")
        )
    warnings = [str(one.message) for one in caught if one.category is InputWarning]
    found = replace(found, variants=found.ran[:1], warnings=[*found.warnings, *warnings])
    return Reply(question.changed(nodes=str(found.ran[0].row["nodes"])), found)


def at_other_sizes(answer: Reply) -> Iterator[Row]:
    """Yield the rows of the scaling curve, without the sizes at which the job cannot run."""
    for nodes in sorted({max(1, round(answer.row["nodes"] * factor)) for factor in CURVE}):
        with suppress(ControlError):
            yield (
                answered(answer.question.changed(nodes=str(nodes))).row if nodes != answer.row["nodes"] else answer.row
            )
