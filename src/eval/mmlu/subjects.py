"""The 57 subjects, with their categories as lm-evaluation-harness assigns them."""

from typing import NamedTuple


class Subject(NamedTuple):
    category: str
    questions: int
    fingerprint: str  # of the published test CSV, to notice a copy that a spreadsheet has altered


CATEGORIES = ("stem", "humanities", "social_sciences", "other")
SUBJECTS = {
    "abstract_algebra": Subject("stem", 100, "e877f7"),
    "anatomy": Subject("stem", 135, "abd8e1"),
    "astronomy": Subject("stem", 152, "c96c34"),
    "business_ethics": Subject("other", 100, "244a45"),
    "clinical_knowledge": Subject("other", 265, "962471"),
    "college_biology": Subject("stem", 144, "f97c74"),
    "college_chemistry": Subject("stem", 100, "323c7f"),
    "college_computer_science": Subject("stem", 100, "633c09"),
    "college_mathematics": Subject("stem", 100, "e8ac47"),
    "college_medicine": Subject("other", 173, "5208c1"),
    "college_physics": Subject("stem", 102, "b8770c"),
    "computer_security": Subject("stem", 100, "b2e5d3"),
    "conceptual_physics": Subject("stem", 235, "e415e6"),
    "econometrics": Subject("social_sciences", 114, "57122c"),
    "electrical_engineering": Subject("stem", 145, "f7b4a3"),
    "elementary_mathematics": Subject("stem", 378, "8f1b4c"),
    "formal_logic": Subject("humanities", 126, "f545d2"),
    "global_facts": Subject("other", 100, "03ceff"),
    "high_school_biology": Subject("stem", 310, "82c2a2"),
    "high_school_chemistry": Subject("stem", 203, "ad7983"),
    "high_school_computer_science": Subject("stem", 100, "376e0c"),
    "high_school_european_history": Subject("humanities", 165, "bd87e6"),
    "high_school_geography": Subject("social_sciences", 198, "a83826"),
    "high_school_government_and_politics": Subject("social_sciences", 193, "4f2082"),
    "high_school_macroeconomics": Subject("social_sciences", 390, "f2eb51"),
    "high_school_mathematics": Subject("stem", 270, "7fa1fa"),
    "high_school_microeconomics": Subject("social_sciences", 238, "e115d8"),
    "high_school_physics": Subject("stem", 151, "2f2764"),
    "high_school_psychology": Subject("social_sciences", 545, "276097"),
    "high_school_statistics": Subject("stem", 216, "c32768"),
    "high_school_us_history": Subject("humanities", 204, "72dbac"),
    "high_school_world_history": Subject("humanities", 237, "05b9eb"),
    "human_aging": Subject("other", 223, "52a6df"),
    "human_sexuality": Subject("social_sciences", 131, "d5f738"),
    "international_law": Subject("humanities", 121, "03b960"),
    "jurisprudence": Subject("humanities", 108, "ddd8be"),
    "logical_fallacies": Subject("humanities", 163, "15a0f0"),
    "machine_learning": Subject("stem", 112, "5bfa44"),
    "management": Subject("other", 103, "d7d2af"),
    "marketing": Subject("other", 234, "f7c565"),
    "medical_genetics": Subject("other", 100, "d2bc84"),
    "miscellaneous": Subject("other", 783, "0e5cc1"),
    "moral_disputes": Subject("humanities", 346, "794270"),
    "moral_scenarios": Subject("humanities", 895, "88aa94"),
    "nutrition": Subject("other", 306, "a2f092"),
    "philosophy": Subject("humanities", 311, "3f4b84"),
    "prehistory": Subject("humanities", 324, "919f80"),
    "professional_accounting": Subject("other", 282, "4f387c"),
    "professional_law": Subject("humanities", 1534, "f2393e"),
    "professional_medicine": Subject("other", 272, "14b944"),
    "professional_psychology": Subject("social_sciences", 612, "7817a1"),
    "public_relations": Subject("social_sciences", 110, "cd1426"),
    "security_studies": Subject("social_sciences", 245, "4e3e4c"),
    "sociology": Subject("social_sciences", 201, "633559"),
    "us_foreign_policy": Subject("social_sciences", 100, "da18dc"),
    "virology": Subject("other", 166, "0a1f9e"),
    "world_religions": Subject("humanities", 171, "b50645"),
}
