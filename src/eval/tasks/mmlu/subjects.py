"""The 57 subjects, with their categories as lm-evaluation-harness assigns them."""

from typing import NamedTuple


class Subject(NamedTuple):
    category: str
    questions: int
    test: str  # fingerprints of the published CSVs, to notice a copy that has been altered
    dev: str


CATEGORIES = ("stem", "humanities", "social_sciences", "other")
SUBJECTS = {
    "abstract_algebra": Subject("stem", 100, "e877f7", "a82ff4"),
    "anatomy": Subject("stem", 135, "abd8e1", "301586"),
    "astronomy": Subject("stem", 152, "c96c34", "1cd066"),
    "business_ethics": Subject("other", 100, "244a45", "69e1c8"),
    "clinical_knowledge": Subject("other", 265, "962471", "9f3144"),
    "college_biology": Subject("stem", 144, "f97c74", "1a6f63"),
    "college_chemistry": Subject("stem", 100, "323c7f", "9ad325"),
    "college_computer_science": Subject("stem", 100, "633c09", "dfabd5"),
    "college_mathematics": Subject("stem", 100, "e8ac47", "3cd219"),
    "college_medicine": Subject("other", 173, "5208c1", "821491"),
    "college_physics": Subject("stem", 102, "b8770c", "2db36b"),
    "computer_security": Subject("stem", 100, "b2e5d3", "4ee7ff"),
    "conceptual_physics": Subject("stem", 235, "e415e6", "d3c787"),
    "econometrics": Subject("social_sciences", 114, "57122c", "c4ebef"),
    "electrical_engineering": Subject("stem", 145, "f7b4a3", "1af9c3"),
    "elementary_mathematics": Subject("stem", 378, "8f1b4c", "330c4a"),
    "formal_logic": Subject("humanities", 126, "f545d2", "65e053"),
    "global_facts": Subject("other", 100, "03ceff", "c79903"),
    "high_school_biology": Subject("stem", 310, "82c2a2", "7a518d"),
    "high_school_chemistry": Subject("stem", 203, "ad7983", "985445"),
    "high_school_computer_science": Subject("stem", 100, "376e0c", "0bc29c"),
    "high_school_european_history": Subject("humanities", 165, "bd87e6", "005e47"),
    "high_school_geography": Subject("social_sciences", 198, "a83826", "19fb2d"),
    "high_school_government_and_politics": Subject("social_sciences", 193, "4f2082", "a2f83f"),
    "high_school_macroeconomics": Subject("social_sciences", 390, "f2eb51", "4d48ea"),
    "high_school_mathematics": Subject("stem", 270, "7fa1fa", "2bc66b"),
    "high_school_microeconomics": Subject("social_sciences", 238, "e115d8", "d9d1cc"),
    "high_school_physics": Subject("stem", 151, "2f2764", "64ddfe"),
    "high_school_psychology": Subject("social_sciences", 545, "276097", "3cb41c"),
    "high_school_statistics": Subject("stem", 216, "c32768", "76683d"),
    "high_school_us_history": Subject("humanities", 204, "72dbac", "54d564"),
    "high_school_world_history": Subject("humanities", 237, "05b9eb", "44a1fe"),
    "human_aging": Subject("other", 223, "52a6df", "0d0300"),
    "human_sexuality": Subject("social_sciences", 131, "d5f738", "a4624b"),
    "international_law": Subject("humanities", 121, "03b960", "bdad25"),
    "jurisprudence": Subject("humanities", 108, "ddd8be", "6c1dc0"),
    "logical_fallacies": Subject("humanities", 163, "15a0f0", "7d3208"),
    "machine_learning": Subject("stem", 112, "5bfa44", "705599"),
    "management": Subject("other", 103, "d7d2af", "a58b20"),
    "marketing": Subject("other", 234, "f7c565", "efdb1c"),
    "medical_genetics": Subject("other", 100, "d2bc84", "cb192b"),
    "miscellaneous": Subject("other", 783, "0e5cc1", "e8b620"),
    "moral_disputes": Subject("humanities", 346, "794270", "cbbea5"),
    "moral_scenarios": Subject("humanities", 895, "88aa94", "8a887e"),
    "nutrition": Subject("other", 306, "a2f092", "734740"),
    "philosophy": Subject("humanities", 311, "3f4b84", "8fa006"),
    "prehistory": Subject("humanities", 324, "919f80", "e0ab56"),
    "professional_accounting": Subject("other", 282, "4f387c", "1b98d3"),
    "professional_law": Subject("humanities", 1534, "f2393e", "98d169"),
    "professional_medicine": Subject("other", 272, "14b944", "9449ff"),
    "professional_psychology": Subject("social_sciences", 612, "7817a1", "35fa95"),
    "public_relations": Subject("social_sciences", 110, "cd1426", "2ef0b4"),
    "security_studies": Subject("social_sciences", 245, "4e3e4c", "437c37"),
    "sociology": Subject("social_sciences", 201, "633559", "396c2a"),
    "us_foreign_policy": Subject("social_sciences", 100, "da18dc", "b38192"),
    "virology": Subject("other", 166, "0a1f9e", "831811"),
    "world_religions": Subject("humanities", 171, "b50645", "0f51fd"),
}
