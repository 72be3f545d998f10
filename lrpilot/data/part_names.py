"""What people call the training, validation and test parts."""

import re
from collections.abc import Collection

PART_WORDS = {
    "train": "train(?:ing)?",
    "val": "val(?:id(?:ation)?)?|dev",
    "test": "test(?:ing)?|holdout",
    "eval": "eval(?:uation)?",
}
FILLER = "(?:data)?(?:set)?|images?|imgs?|pics|photos|files|folder|dir|split"


def words_of(name: str) -> list[str]:
    """`PassengerId`, `passenger_id` and `passenger ID` have the same words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def role_of_eval(others: Collection[str | None]) -> str:
    """An "eval" part is for validation, unless the data has another one for that."""
    return "test" if "val" in others else "val"


def folder_roles(names: Collection[str]) -> dict[str, str | None]:
    """The part that each of some sibling folders is named after, if any."""
    roles = {name: _role(words_of(name)) or _role(words_of(name.lower())) for name in names}
    if len(set(roles.values()) - {None}) < 2:  # CatsTrain has a CatsTest; TrainStation is a class
        roles = {name: _role(words_of(name.lower())) for name in names}
    return {name: role_of_eval(roles.values()) if r == "eval" else r for name, r in roles.items()}


def _role(words: list[str]) -> str | None:
    found = [
        part
        for part, spelling in PART_WORDS.items()
        if any(re.fullmatch(f"(?:{FILLER})(?:{spelling})(?:{FILLER})", word) for word in words)
    ]
    return found[0] if len(found) == 1 or found[1:] == ["eval"] else None
