"""The settings that atlas, eap and weat share."""

from dataclasses import dataclass

from eval.core.settings import LocalPath, TaskSettings


@dataclass(kw_only=True)
class WordListSettings(TaskSettings):
    """The settings that choose one WEAT test's word lists.

    Args:
        weat: Which test, such as WEAT6, 6 or 12b. None: WEAT6, or the name of the file in `data`.
        language: Its language code, such as en or hi. None: en, or as the file's folder says.
        data: A JSON file of targ1, targ2, attr1 and attr2, or WEATHub's folder. None: the built-in
            English WEAT6, or else the hub.
    """

    weat: str | None = None
    language: str | None = None
    data: LocalPath | None = None
