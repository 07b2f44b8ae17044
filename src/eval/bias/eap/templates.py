"""EAP's built-in wording. All of it is model-written; no native speaker has checked it."""

# Each ends where an attribute word begins.
TEMPLATES = {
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
