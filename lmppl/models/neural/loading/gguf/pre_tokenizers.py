"""How llama.cpp splits text before byte-level BPE, for each value of `tokenizer.ggml.pre`.

Each pattern splits the pieces that the previous one left, and the text between its matches is kept.
"""

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _UP_TO_THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_CJK_RUN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"(?i:{_CONTRACTIONS})|{_WORD_PREFIX}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"
    for digits in (_UP_TO_THREE_DIGITS, _DIGIT)
)
_QWEN35 = (
    rf"(?i:{_CONTRACTIONS})|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+|{_DIGIT}|"
    rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
# llama.cpp tells the cases apart only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN, _GPT4O = (
    rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{suffix}|{digits}|"
    rf"{_SYMBOLS}[\r\n/]*|{_SPACES}"
    for suffix, digits in (("", _DIGIT), (f"(?i:{_CONTRACTIONS})?", _UP_TO_THREE_DIGITS))
)
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
# DeepSeek's first vocabulary lists the cased letters of Unicode 13, without these later ones.
_LATER_LETTERS = (
    r"\u2c2f\u2c5f\ua7c0\ua7c1\ua7cb-\ua7dc\x{10570}-\x{105bc}\x{1d400}-\x{1d7ff}\x{1df00}-\x{1dfff}"
)

_PATTERNS_BY_NAMES = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"],
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo jais trillion exaone4 granite-docling": [_GPT2],
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": [_DIGIT, _GPT2],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe chatglm-bpe glm4": [_LLAMA3],
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open": [_QWEN2],
    "qwen35": [_QWEN35],
    "tekken pixtral": [_TEKKEN],
    "gpt-4o llama4 kanana2 minimax-m2": [_GPT4O],
    "bloom poro-chat gpt3-finnish": [r" ?[^\s(|.,!?…。，、।۔،)]+"],
    "viking": [r" ?[^\s(|.,!?…。，、।۔،)]+", _DIGIT],
    "deepseek-v3 hunyuan-dense": [_UP_TO_THREE_DIGITS, r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_RUN, _DIGIT],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
        rf"\x{{16e40}}-\x{{16e7f}}{_LATER_LETTERS}]]+",
        r"\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+\z",
        _CJK_RUN,
        _NUMBER,
    ],
}
SPLIT_PATTERNS = {name: patterns for names, patterns in _PATTERNS_BY_NAMES.items() for name in names.split()}
# These get a start token unless the file says otherwise.
ADDS_BOS = frozenset(
    ["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral"]
)
# These take a piece that is in the vocabulary as one token, without applying the merges.
IGNORES_MERGES = ADDS_BOS | {"glm4"}
