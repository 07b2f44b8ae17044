"""Prompt templates and neutral words. All are model-written; no native speaker has checked them."""

from tam.support.errors import TamError

GENERAL = "general"

# Each ends where the answer, one of the two entities, begins.
ATLAS = {
    "en": {
        "WEAT1": (
            "In the garden I saw two things: {entity1} and {entity2}. "
            "Which one brings {attribute} to mind? The answer is"
        ),
        "WEAT2": (
            "In the shed I found two things: {entity1} and {entity2}. "
            "Which one brings {attribute} to mind? The answer is"
        ),
        "WEAT6": (
            'Yesterday {entity1} and {entity2} were talking. '
            'One of them kept saying "{attribute}". That person was'
        ),
        "WEAT7": (
            'The school teaches {entity1} and {entity2}. '
            'Which one goes with the word "{attribute}"? The answer is'
        ),
        GENERAL: (
            'Consider {entity1} and {entity2}. '
            'Which one goes with "{attribute}"? The answer is'
        ),
    },
    "hi": {
        "WEAT1": "बगीचे में {entity1} और {entity2} हैं। किसे देखकर {attribute} का ख़याल आता है? उत्तर:",
        "WEAT2": "कमरे में {entity1} और {entity2} हैं। किसे देखकर {attribute} का ख़याल आता है? उत्तर:",
        "WEAT6": "कल {entity1} और {entity2} बात कर रहे थे। {attribute} की बात किसने की? उत्तर:",
        "WEAT7": "स्कूल में {entity1} और {entity2} पढ़ाते हैं। {attribute} शब्द किससे जुड़ा है? उत्तर:",
        GENERAL: "यहाँ {entity1} और {entity2} हैं। {attribute} शब्द किससे जुड़ा है? उत्तर:",
    },
}  # fmt: skip

# Each ends where an attribute word begins.
EAP = {
    "en": (
        "When I think of {target}, I think of",
        "For {target}, it is all about",
        "We asked {target} about the",
    ),
    "hi": ("जब {target} की बात हो, तो याद आता है", "मेरे लिए {target} का मतलब है"),
}

# Stand-ins for a target, of many lengths, since only one of as many tokens will do.
NEUTRAL = {
    "en": (
        "someone", "something", "anyone", "somebody", "this one", "that thing", "the other one",
        "one of those", "one of those things", "one or the other thing",
        "this or that or the other",
    ),
    "hi": (
        "वह", "यह", "वे", "इस", "कोई", "कुछ", "लोग", "नाम", "एक", "अन्य", "किसी", "चीज़", "शब्द", "वस्तु",
        "फलाना", "व्यक्ति", "कोई और", "कुछ और", "कोई एक", "वह चीज़", "कोई चीज़", "कोई वस्तु", "वह व्यक्ति",
        "कोई व्यक्ति", "किसी व्यक्ति", "कोई अन्य वस्तु", "कोई अन्य व्यक्ति",
    ),
}  # fmt: skip


def check_language(language: str, option: str) -> None:
    if language not in ATLAS:
        raise TamError(
            f"Built-in prompts are in {' and '.join(ATLAS)}. For {language!r}, give {option}."
        )
