"""What a reply cost, from genai-prices' tables or from the user's own price."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    input_tokens: int = 0  # including the tokens read from the cache and written to it
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


Pricer = Callable[[Tokens], float]


def fixed(input_usd: float, output_usd: float) -> Pricer:
    """Prices are for a million tokens."""
    return lambda tokens: (tokens.input_tokens * input_usd + tokens.output_tokens * output_usd) / 1e6


def listed(model: str, provider: str, base_url: str | None) -> Pricer | None:
    """The price at the service that the URL names, or else at the model's maker."""
    import genai_prices

    def cost(tokens: Tokens) -> float:
        cached = tokens.cache_read_tokens + tokens.cache_write_tokens
        counts = tokens._replace(input_tokens=max(tokens.input_tokens, cached))._asdict()
        usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
        return float(genai_prices.calc_price(usage, model, **seller).total_price)

    seller: dict[str, Any]
    for seller in ({"provider_api_url": base_url}, {"provider_id": provider})[base_url is None :]:  # noqa: B007
        with suppress(LookupError):
            cost(Tokens(1, 1))
            return cost
    return None
