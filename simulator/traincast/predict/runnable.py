"""Whether a case's framework could run it."""

from math import gcd

from traincast.config.framework_rules import BrokenRule, ModelTraits, broken_rules
from traincast.predict.case import Case


def rules_broken_by(case: Case) -> list[BrokenRule]:
    """Return the rules of its framework that a case breaks. Raises InputError if its settings do not resolve."""
    if not (model := case.architecture):
        return []
    kv_heads = gcd(*(getattr(layer.mixer, "kv_heads", layer.mixer.heads) for layer in model.kinds))
    return list(broken_rules(case.config, ModelTraits(kv_heads, bool(model.experts), model.tied_embeddings)))
