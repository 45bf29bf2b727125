"""A tool's return annotation: whether it may wait for a signal, and how to read its stored result back as that type."""

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Any

from perdure.core.content import Content, Data, value_of
from perdure.core.files import File, FileRef
from perdure.tools.failures import ToolError
from perdure.tools.signature import Signature
from perdure.tools.waiting import WaitFor

if TYPE_CHECKING:
    import pydantic


class Returns:
    def __init__(self, signature: Signature | None) -> None:
        self._signature = signature

    @cached_property
    def may_wait(self) -> bool:
        return WaitFor in self._alternatives

    def value(self, content: Content, file_of: Callable[[FileRef], File]) -> Any:
        """The result as the type. Where a tool gave other JSON than it declares, or declares none, that JSON."""
        if content.has_files:
            parts = [file_of(it) if isinstance(it, FileRef) else value_of(Content(it)) for it in content.parts]
            is_list = len(parts) > 1 or any((typing.get_origin(it) or it) is list for it in self._alternatives)
            return parts if is_list else parts[0]
        if self._adapter is None:
            return value_of(content)
        if len(content.parts) == 1 and isinstance(part := content.parts[0], Data):
            with suppress(ValueError):
                return self._adapter.validate_json(part.json, by_name=True)
            return part.value
        for stand_in in (content.text, None):  # the text may be a note, as when a person confirmed the call
            with suppress(ValueError):
                return self._adapter.validate_python(stand_in)
        raise ToolError(f"The call took effect, but there is no value of its type to give. {content.text}")

    @cached_property
    def _alternatives(self) -> tuple[Any, ...]:
        if self._signature is not None:
            with suppress(Exception):  # the annotation may name a type that is imported only for type checkers
                annotation = inspect.signature(self._signature.function).return_annotation
                hint = self._signature.hint(
                    inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
                )
                return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, UnionType) else (hint,)
        return ()

    @cached_property
    def _adapter(self) -> "pydantic.TypeAdapter[Any] | None":
        import pydantic

        with suppress(Exception):  # there is no annotation, or it is not for data
            return pydantic.TypeAdapter(reduce(or_, [it for it in self._alternatives if it is not WaitFor]))
        return None
