"""What a tool does to the world, which decides whether an interrupted call may run again."""

from enum import StrEnum


class Effect(StrEnum):
    READ = "read"
    IDEMPOTENT = "idempotent"
    UNSAFE = "unsafe"

    @property
    def is_repeatable(self) -> bool:
        return self is not Effect.UNSAFE
