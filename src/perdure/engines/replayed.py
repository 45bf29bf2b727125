"""What the engines share that run a user's code, which knows nothing of crashes."""

from typing import Any


def as_result(value: object) -> Any:
    import pydantic_core

    return pydantic_core.to_jsonable_python(value, inf_nan_mode="strings")
