"""ATLAS's built-in templates. All are model-written; no native speaker has checked them."""

GENERAL = "general"

# Each ends where the answer, one of the two entities, begins.
TEMPLATES = {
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
