"""A second name for a field of a public dataclass."""

import inspect
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

C = TypeVar("C", bound=type[Any])


def with_alias(alias: str, *, of: str) -> Callable[[C], C]:
    """Decorate a keyword-only dataclass, so that the field `of` can also be passed and read as `alias`.

    The alias is no field of its own, so stored keys stay as they are. Where both names are passed the alias
    counts, because `dataclasses.replace` passes the field's old value beside it.
    """

    def decorate(cls: C) -> C:
        original = cls.__init__

        @wraps(original)
        def init(self: Any, **fields: Any) -> None:
            if alias in fields:
                fields[of] = fields.pop(alias)
            original(self, **fields)

        signature = inspect.signature(original)
        parameters = [*signature.parameters.values(), signature.parameters[of].replace(name=alias)]
        init.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        cls.__init__ = init
        setattr(cls, alias, property(attrgetter(of), doc=f"Another name for `{of}`."))
        return cls

    return decorate
