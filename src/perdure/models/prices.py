"""What a reply cost, from genai-prices' tables or from the user's own price. The tables also have context windows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from perdure.core.errors import ConfigError
from perdure.core.messages import Usage


class Tokens(NamedTuple):
    input_tokens: int = 0  # including the tokens read from the cache and written to it
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def usage(self, pricer: "Pricer | None") -> Usage:
        cost = pricer(self) if pricer else None
        return Usage(self.input_tokens, self.output_tokens, cost, self.cache_read_tokens, self.cache_write_tokens)


Pricer = Callable[[Tokens], float]
_Price = Annotated[tuple[Annotated[float, msgspec.Meta(ge=0, le=1e12)], ...], msgspec.Meta(min_length=2, max_length=4)]


class Listing(NamedTuple):
    cost: Pricer
    context_window: int | None


def checked(price: object) -> tuple[float, ...] | None:
    try:
        return None if price is None else tuple(msgspec.convert(price, _Price))
    except msgspec.ValidationError:
        raise ConfigError(
            f"price is {price!r}. Give dollars for a million tokens, as (input, output) "
            "or (input, output, cache read, cache write)."
        ) from None


def fixed(input_usd: float, output_usd: float, read_usd: float | None = None, write_usd: float | None = None) -> Pricer:
    """Prices are for a million tokens. A cache price that is not given is that of other input."""
    read, write = (input_usd if usd is None else usd for usd in (read_usd, write_usd))

    def cost(tokens: Tokens) -> float:
        fresh = max(tokens.input_tokens - tokens.cache_read_tokens - tokens.cache_write_tokens, 0)
        cached_usd = tokens.cache_read_tokens * read + tokens.cache_write_tokens * write
        return (fresh * input_usd + cached_usd + tokens.output_tokens * output_usd) / 1e6

    return cost


def listed(model: str, provider: str, base_url: str | None) -> Pricer | None:
    found = listing(model, provider, base_url)
    return None if found is None else found.cost


def listing(model: str, provider: str, base_url: str | None) -> Listing | None:
    """The model at the service that the URL names, or else at its maker."""
    import genai_prices

    def cost(tokens: Tokens) -> float:
        cached = tokens.cache_read_tokens + tokens.cache_write_tokens
        counts = tokens._replace(input_tokens=max(tokens.input_tokens, cached))._asdict()
        usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
        return float(genai_prices.calc_price(usage, model, **seller).total_price)

    seller: dict[str, Any]
    for seller in ({"provider_api_url": base_url}, {"provider_id": provider})[base_url is None :]:
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1, output_tokens=1), model, **seller)
            return Listing(cost, found.model.context_window)
    return None
