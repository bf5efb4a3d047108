"""Flags that classify settings. `settings.py` assigns them."""

from enum import Flag, auto


class SettingFlag(Flag):
    """How lmppl uses a setting. `settings.get_setting_names` returns the settings that have a flag."""

    NONE = 0
    # How it enters an evaluation's identity. With neither flag, it affects nothing that is stored, or it names
    # something whose content is part of the model's identity.
    SIGNED = auto()  # can change the score, so it is in the signature and in the cache key
    KEYED = auto()  # changes what is read or stored, but not the score of a given text: cache key only

    # Which models support it. A setting with none of these flags applies to all models.
    SEQUENCE = auto()  # models that read a text as a sequence
    WINDOW = auto()  # models with a limited context length
    NEURAL = auto()
    OPT_IN = auto()  # models that declare support for it

    AT_LOAD = auto()  # fixed when a scorer is created, so it cannot change between evaluations
    READS_TRAINING = auto()  # controls how the training text is read
    LIMITS_VOCABULARY = auto()  # controls which training words are in the vocabulary
    COUNTS_WORDS = auto()  # controls what a topic model counts as a word
    TRAIN_OPTION = auto()  # an option of `lmppl train`
    REPEATABLE = auto()  # a list is a single value, not a sweep
    MAY_BE_PATH = auto()  # in a job file, it may be a path relative to that file


SIGNED, KEYED, AT_LOAD = SettingFlag.SIGNED, SettingFlag.KEYED, SettingFlag.AT_LOAD
MODEL_SPECIFIC = SettingFlag.SEQUENCE | SettingFlag.WINDOW | SettingFlag.NEURAL | SettingFlag.OPT_IN
READING = SettingFlag.READS_TRAINING | SettingFlag.TRAIN_OPTION
FITTING = SettingFlag.OPT_IN | AT_LOAD | SettingFlag.TRAIN_OPTION
