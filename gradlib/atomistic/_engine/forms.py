"""The ways in which the host functions may evaluate a model."""

from gradlib.atomistic._model import tables
from gradlib.atomistic._model.model import Model
from gradlib.atomistic._model.narrowing import narrowed


def forms(model: Model, order: int = 1) -> list[Model]:
    """Narrow tables, whole tables, networks: as far as `model` has them, each slower and good for closer atoms.

    Tables serve only if they match the `order` of derivative that is wanted.
    """
    tabulated = [narrowed(model), model] if (model.table_order or 0) >= order and not tables.is_worn(model) else []
    return [*dict.fromkeys(tabulated), model.dense()]


def can_pool(model: Model, crowded: bool) -> bool:
    """Whether one segment of slots will do. Dropping the neighbours beyond a `sel` by type takes one for each type."""
    is_able = all(part.takes_pooled_slots and (part.settings.mixed or not crowded) for part in model.parts)
    return is_able and len(model.type_map) > 1
