"""Which of a column's values may stand in the schema, which every device and every copy of the model carries."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedtier.data.schema.given_names import GIVEN_NAMES
from fedtier.data.schema.levels import levels_of
from fedtier.data.table import Column

FEWEST_FLEET_ROWS = 10  # where the devices' rows vouch for a value that is scarce in a small public sample
MOST_FLEET_VALUES = 50  # more are as likely to be people with many rows each
SENTENCE = 7  # words
FEWEST_NAMES = 6  # a few values in title case, such as `North Wing`, are usually no people

_PERSONS = re.compile(
    r"((first|last|full|given|family|sur|fore|nick|user|patient|vor|nach)?name|nom|nombre|nome|initial|patient|person"
    r"|subject|participant|resident|customer|client|member|employee|student|user|owner|doctor|physician|nurse"
    r"|wearer|visitor|guest|caregiver|carer|clinician|surgeon|therapist|technician|inspector|supervisor|teacher|author"
    r"|contact|kin|who|e?mail|(tele)?phone|address|street|ssn|mrn|passport)s?|(환자)?(이름|성명)|환자명?|姓名|氏名|名前|患者"
)
_ROLES = {"operator", "driver", "worker", "staff", "manager", "agent"}  # which also head kinds of things
_DONE_BY = re.compile(r"(assigned|approved|checked|created|entered|inspected|recorded|reviewed|seen|signed) (by|to)")
_QUALIFIERS = {"id", "no", "nr", "number", "first", "middle", "last", "full", "given", "family", "home", "next"}
_QUALIFIERS |= {"of", "s", "e", "pt", "attending", "emergency", "번호"}
_NOTES = re.compile(r"(note|comment|remark|memo)s?|메모|비고|备注|備考")
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "0", "1", "unknown"}
_EMAIL = re.compile(r"[^\s@]@[^\s@.]+\.\w")
# Dr Roth, or J. Roth. Four initials also begin N. America and E. Coli.
_TITLED = re.compile(r"(Dr|Mr|Mrs|Ms|Miss|Prof|(?![NSEW])[A-Z](?=\.))(\. ?| )[A-Z][a-z]")
_ACRONYM = re.compile(r"[A-Z]{3}[^a-zA-Z]*")  # such as the airport MIA
_SERIAL = re.compile(r"[^\d@]{0,12}\d{1,4}|([a-zA-Z]{1,12}[-_])?.")  # such as P017, B or pump-a, which only count
_INSTITUTIONS = re.compile(r"hospital|clinic|cent(er|re)|university|college|school|institute|airport|station|factory")
_THINGS = re.compile(
    rf"{_INSTITUTIONS.pattern}|city|town|village|county|district|region|state|country|plant|store|branch"
    r"|company|manufacturer|brand|product|model|material|species|organism|optimi[sz]er"
)
_KOREAN_NAME = re.compile("[김이박최정강조윤장임한오서신권황안송류전홍고문양손배백허유남노][가-힣]{2}")


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))]


def _topic(name: str) -> list[str]:
    """The words of a column's name that say what it holds."""
    return [word for word in words_of(name) if word not in _QUALIFIERS]


def names_people(name: str) -> bool:
    """True of `patient`, `PatientID` and `last_name`, but not of `patient_type` or `drug_name`."""
    words = _topic(name)
    words = words[1:] if len(words) == 2 and words[0] in _ROLES and words[1] == "name" else words
    return bool(words) and (all(map(_PERSONS.fullmatch, words)) or bool(_DONE_BY.fullmatch(" ".join(words))))


def _names_things(name: str) -> bool:
    """True of `home_town` and `product name`, whose values may well sound like people."""
    return any(map(_THINGS.fullmatch, [word for word in _topic(name) if word != "name"][-1:]))


def _is_institution(text: str) -> bool:
    return any(map(_INSTITUTIONS.fullmatch, words_of(text)))


def _known_name(text: str) -> str | None:
    """The name in `anna`, `Anna Roth`, `ROTH, ANNA` or `Dr Roth`."""
    words = words_of(text.rpartition(",")[2])
    if not 0 < len(words) <= 4 or _ACRONYM.fullmatch(text) or _is_institution(text):
        return None
    return words[0] if words[0] in GIVEN_NAMES else text if _TITLED.match(text) else None


def _is_full_name(text: str) -> bool:
    words = text.replace(",", " ").split()
    titled = 2 <= len(words) <= 4 and all(re.fullmatch(r"([^\W\d_]|[.'’-])+", word) for word in words)
    titled = titled and all(word[0].isupper() for word in (words[0], words[-1])) and not _is_institution(text)
    return titled or bool(_KOREAN_NAME.fullmatch(text))


def _are_full_names(texts: set[str]) -> bool:
    return sum(map(_is_full_name, texts)) >= 0.8 * len(texts)


def _has_known_names(texts: set[str]) -> bool:
    """No list has most people's names, so a quarter of the values is enough. A single name may be a town or a make."""
    known = [*filter(None, map(_known_name, texts))]
    if 4 * len(known) < max(1, len(texts)):
        return False
    return len(set(known)) > 1 or 2 * len(known) >= len(texts) or _are_full_names(texts)


def _has_addresses(texts: set[str]) -> bool:
    return 2 * sum(bool(_EMAIL.search(text)) for text in texts) > len(texts)


def are_people(name: str, texts: Iterable[str]) -> bool:
    """Whether devices or sites are named after people. Places such as `North Wing` and serial numbers are not."""
    texts = set(texts)
    if _topic(name) == ["client"]:  # which is the field's word for a device
        by_heading = _are_full_names(texts)
    else:
        by_heading = names_people(name) and not all(map(_SERIAL.fullmatch, texts))
    return by_heading or (not _names_things(name) and _has_known_names(texts)) or _has_addresses(texts)


def why_personal(name: str, texts: Iterable[str]) -> str | None:
    """Return why the column seems personal, or None. Its name and its distinct values decide, not their counts."""
    texts = set(texts)
    if {text.lower() for text in texts} <= _ANSWERS:
        return None
    by_values = (len(texts) >= FEWEST_NAMES and _are_full_names(texts)) or _has_known_names(texts)
    if names_people(name) or (by_values and not _names_things(name)):
        return "seems to name people"
    if _has_addresses(texts):
        return "holds e-mail addresses"
    if _NOTES.fullmatch("".join(words_of(name)[-1:])) or 2 * sum(map(is_sentence, texts)) > len(texts):
        return "seems to hold free text"
    return None


def is_sentence(text: str) -> bool:
    return len(text.split()) >= SENTENCE


def counts_of(column: Column) -> Counter[str]:
    """The rows of each level, in the levels' order."""
    found = levels_of(column)
    return Counter(dict(zip(found.keys, np.bincount(found.codes[found.codes >= 0]).tolist(), strict=True)))


def widespread(column: Column, owners: np.ndarray) -> set[str]:
    """The levels that many rows have and, if there are several devices, more than one. `owners` numbers each row's."""
    found = levels_of(column)
    codes, owners = found.codes[found.codes >= 0], owners[found.codes >= 0]
    usual = np.flatnonzero(np.bincount(codes) >= FEWEST_FLEET_ROWS)
    if len(usual) > MOST_FLEET_VALUES:
        return set()
    alone = not len(owners) or not np.ptp(owners)
    return {found.keys[code] for code in usual if alone or np.ptp(owners[codes == code])}
