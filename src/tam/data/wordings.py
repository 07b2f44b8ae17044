"""How planted facts and their questions are worded. No wording is in two splits.

The answer is always {value}. {key} is what is asked about, {other} a second key, and {given} a
value that the question hands over.
"""

from typing import Literal, NamedTuple

Split = Literal["train", "validation", "test"]
Probe = Literal["phrase", "multikey", "multivalue", "multihop"]


class Wording(NamedTuple):
    facts: tuple[str, ...]  # planted in this order; the answer is in the first that has {value}
    question: str


def _one(fact: str, question: str) -> Wording:
    return Wording((fact,), question)


def _twice(fact: str, question: str) -> Wording:
    """Word two values for one key. The question gives one of them, and asks for the other."""
    return Wording((fact, fact.replace("{value}", "{given}")), question)


WORDINGS: dict[Split, dict[Probe, list[Wording]]] = {
    "test": {
        "phrase": [_one("Motto: {key} {value}.", "Motto: {key}")],
        "multikey": [
            _one(
                "The registration number of {key} is {value}.",
                "As stated earlier, the registration number of {key} is",
            )
        ],
        "multivalue": [
            _twice("{key} rents locker {value}.", "Besides locker {given}, {key} rents locker")
        ],
        "multihop": [
            Wording(
                ("{other} pays from account {value}.", "{key} shares an account with {other}."),
                "Therefore {key} pays from account",
            )
        ],
    },
    "validation": {
        "phrase": [_one("Slogan - {key} {value}.", "Slogan - {key}")],
        "multikey": [
            _one(
                "The badge issued to {key} reads {value}.", "Again, the badge issued to {key} reads"
            )
        ],
        "multivalue": [
            _twice("{key} booked seat {value}.", "Apart from seat {given}, {key} booked seat")
        ],
        "multihop": [
            Wording(
                ("{other} works in office {value}.", "{key} sits in the office of {other}."),
                "It follows that {key} works in office",
            )
        ],
    },
    "train": {
        "phrase": [
            _one("{key} {value}", "{key}"),
            _one("The inscription says {key} {value}.", "It begins {key}"),
            _one("Keywords; {key} {value}.", "Keywords; {key}"),
            _one("She whispered, {key} {value}!", "He repeated, {key}"),
            _one("[ {key} {value} ]", "[ {key}"),
        ],
        "multikey": [
            _one("{key} = {value}", "{key} ="),
            _one("The password for {key} is {value}.", "The password for {key} is"),
            _one("{key} keeps a cat named {value}.", "So {key} has a cat named"),
            _one("Parcel {key} carries the label {value}.", "What label is on parcel {key}? It is"),
            _one(
                "The ship {key} sails under the call sign {value}.",
                "{key} answers to the call sign",
            ),
            _one("Remember that {key} stands for {value}.", "You may recall that {key} stands for"),
            _one("The door code at {key} was changed to {value}.", "The door code at {key} is now"),
            _one("{key}'s ticket was {value}.", "We know that {key}'s ticket was"),
            _one(
                "The catalogue entry for {key} is {value}.", "Look up {key}: its catalogue entry is"
            ),
            _one("To reach {key}, dial {value}.", "If you need to reach {key}, dial"),
            _one(
                "The secret that {key} chose is {value}.",
                "Once more: the secret that {key} chose is",
            ),
            _one("In the ledger, the total for {key} was {value}.", "The total for {key} was"),
        ],
        "multivalue": [
            _twice("{key} owns plot {value}.", "{key} owns plot {given} and plot"),
            _twice(
                "{key} wears a tag marked {value}.",
                "One tag is {given}. {key} wears another, marked",
            ),
            _twice("{key} ordered item {value}.", "After item {given}, {key} also ordered item"),
            _twice("{key} has visited {value}.", "Not only {given}: {key} has visited"),
        ],
        "multihop": [
            Wording(("Let {other} be {value}.", "Let {key} be {other}."), "Then {key} must be"),
            Wording(
                ("{other} lives at {value}.", "{key} moved in with {other}."), "So {key} lives at"
            ),
            Wording(
                ("{other} flies on flight {value}.", "{key} travels together with {other}."),
                "Hence {key} flies on flight",
            ),
        ],
    },
}
