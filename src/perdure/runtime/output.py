"""Typed results: the type that a task's answer must have."""

import json
import re
from typing import Any

from perdure.core.errors import ConfigError

ATTEMPTS = 3  # an invalid answer goes back to the model twice
_FENCED = re.compile(r"```[\w-]*\s(.*)```", re.DOTALL)


class BadOutput(ValueError):
    """Its message lists what is wrong, for the model."""

    @property
    def correction(self) -> str:
        return f"Your answer does not fit its schema: {self}. Give the whole answer again, as JSON and nothing else."


class OutputType:
    def __init__(self, kind: Any) -> None:
        import pydantic

        self.kind = kind
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
            self.schema: dict[str, Any] = json.loads(json.dumps(self._adapter.json_schema(), allow_nan=False))
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            raise ConfigError(
                f"output is {kind!r:.100}, which has no JSON schema ({cause}). Give a type that Pydantic validates, "
                "such as a model, a dataclass, a TypedDict or list[int]."
            ) from error

    def from_answer(self, text: str) -> Any:
        """The value in a model's answer, which may stand in a code fence or, if it is a string, lack its quotes."""
        text = text.strip()
        for candidate in (text, *_FENCED.findall(text)):
            try:
                json.loads(candidate)
            except (ValueError, RecursionError):
                continue
            if self.schema.get("type") != "string" or candidate.lstrip().startswith('"'):
                return self._validated(candidate)
        try:
            return self._validated(json.dumps(text))
        except BadOutput:
            return self._validated(text)  # for the error, which says where the JSON is broken

    def from_json(self, value: Any) -> Any:
        return self._validated(json.dumps(value))

    def to_json(self, value: Any) -> Any:
        return json.loads(self._adapter.dump_json(value, by_alias=True, round_trip=True))

    def _validated(self, text: str) -> Any:
        import pydantic

        try:
            return self._adapter.validate_json(text, by_name=True)
        except pydantic.ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:20]
            lines = [": ".join(filter(None, (".".join(map(str, it["loc"])), it["msg"][:300]))) for it in problems]
            raise BadOutput("; ".join(lines)) from None


def asking_for(schema: dict[str, Any]) -> str:
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return f"Give your final answer as one JSON value, with no other text. It must fit this JSON schema: {text}"
