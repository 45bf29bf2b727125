"""Splits a docstring between a tool's description and its parameters, so that none of it is lost."""

import re
from collections.abc import Collection

# A type that says no more than the schema does. An entry with any other remark stays in the description.
_TYPE = r"[\w.]+(?:\[[\w.\[\], |]*\])?(?: \| [\w.]+)*(?:, optional)?"
_EMPTY_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Params):[ \t]*$(?!\s*\n[ \t]+\S)"  # Google's style
    r"|^Parameters\n-+$(?=\s*\Z|\s*^.+\n-+$)",  # NumPy's
    re.MULTILINE,
)


def split_docstring(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text without the entries of these parameters, and what those entries say."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    try:
        entries = docstring_parser.parse("\n" + text).params  # it takes the first line's indentation for granted
    except Exception:  # a docstring in no known style is all description
        return text, {}
    about: dict[str, str] = {}
    # The parser drops what it does not know, so its entries are cut from the text, and the rest is kept as written.
    for entry in entries:
        if (name := entry.arg_name) in parameters and name not in about and entry.description:
            about[name] = entry.description
            head = rf"[:@]param (?:{_TYPE} )?{name}:|{name}(?: ?\({_TYPE}\))?:|{name}(?: ?: {_TYPE})?$"
            words = r"\s+".join(map(re.escape, entry.description.split()))
            text = re.sub(rf"(?m)^[ \t]*(?:{head})\s*{words}[ \t]*$\n?", "", text, count=1)
            text = re.sub(rf"(?m)^[:@]type {name}: {_TYPE}$\n?", "", text)
    return re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text)).strip(), about
