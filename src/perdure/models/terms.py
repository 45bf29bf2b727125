"""The one rule that fits an agent's temperature and thinking to what a model takes, for every request."""

from typing import NamedTuple

from perdure.core.messages import ModelRequest
from perdure.models.quirks import EFFORTS, Traits


class Terms(NamedTuple):
    traits: Traits
    temperature: float | None
    effort: str | None  # one of EFFORTS; None leaves it to the provider
    is_thinking: bool
    warnings: tuple[str, ...]


def terms_for(request: ModelRequest, traits: Traits, name: str) -> Terms:
    wanted = "none" if request.thinking == "off" else request.thinking
    enough = EFFORTS[EFFORTS.index(wanted) :] if wanted else ()
    effort = next((it for it in enough if it in traits.efforts), None)
    warnings = []
    if request.tools and not traits.thinks_with_tools and "none" in traits.efforts and wanted != "none":
        effort = "none"
        warnings.append(
            f"{name} takes tools only with its thinking off, so that is off. "
            f"To have both, name it as openai:{name.partition(':')[2]}."
        )
    elif effort != wanted:
        outcome = "it gets the nearest that it takes" if effort else "that is left out"
        warnings.append(f'{name} does not take thinking="{request.thinking}", so {outcome}.')
    is_thinking = effort != "none" if effort else traits.thinks_by_default
    temperature = request.temperature
    is_refused = traits.temperature == "never" or (traits.temperature == "unless_thinking" and is_thinking)
    if temperature is not None and is_refused:
        when = "" if traits.temperature == "never" else " while it thinks"
        warnings.append(f"{name} does not take temperature={temperature:g}{when}, so that is left out.")
        temperature = None
    return Terms(traits, temperature, effort, is_thinking, tuple(warnings))
