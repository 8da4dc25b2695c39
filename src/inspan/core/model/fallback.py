"""What the processes share about a model that runs through transformers."""

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import ModelSpec
from inspan.core.settings import Settings

# The family in such a model's ModelSpec, which lists no layers: the worker finds them.
FALLBACK = "transformers"


class Survey(msgspec.Struct, frozen=True, tag=True):
    """Asks what a model is, from its config and code alone."""

    settings: Settings
    folder: str


class Measured(msgspec.Struct, frozen=True, tag=True):
    spec: ModelSpec
    notes: list[str]


def refusal(reason: str, fix: str = "Use a model of a built-in family.") -> InspanError:
    seen = f"Inspan cannot run this model through transformers: {reason}."
    return InspanError(Cause.MODEL_UNSUPPORTED, seen, fix)
