"""The writing systems that fastlr tells apart. Saved models depend on these names and ranges."""

LATIN, DIGITS, SYMBOLS, BLANK = range(4)
LETTER_WEIGHT = 4  # a byte of a letter counts for so many of digits or symbols

# Each script, and the first code point of each of its ranges. A range ends where the next starts.
_STARTS = {
    "Latin": (0x41, 0x61, 0xC0, 0x1D00, 0xA720, 0xFB00, 0xFF21, 0x1D400),
    "digits": (0x30, 0xFF10),
    "symbols": (
        0x21,
        0x3A,
        0x5B,
        0x7B,
        0xA1,
        0x2010,
        0x2E00,
        0xFE00,
        0xFF00,
        0xFF1A,
        0xFF5B,
        0xFFE0,
        0x1F000,
    ),
    "blank": (0, 0xA0, 0x300, 0x2000),  # with marks, which belong to their letters
    "Greek": (0x370, 0x1F00),
    "Cyrillic": (0x400,),
    "Armenian": (0x530,),
    "Hebrew": (0x590, 0xFB1D),
    "Arabic": (0x600, 0xFB50, 0xFE70),
    "Devanagari": (0x900,),
    "Bengali": (0x980,),
    "Gurmukhi": (0xA00,),
    "Gujarati": (0xA80,),
    "Oriya": (0xB00,),
    "Tamil": (0xB80,),
    "Telugu": (0xC00,),
    "Kannada": (0xC80,),
    "Malayalam": (0xD00,),
    "Sinhala": (0xD80,),
    "Thai": (0xE00,),
    "Lao": (0xE80,),
    "Tibetan": (0xF00,),
    "Myanmar": (0x1000,),
    "Georgian": (0x10A0,),
    "Hangul": (0x1100, 0x3130, 0xAC00, 0xFFA0),
    "Ethiopic": (0x1200,),
    "Khmer": (0x1780,),
    "kana": (0x3040, 0xFF66),
    "Han": (0x3100, 0x3190, 0xF900, 0x20000),
    "other": (0x13A0, 0x1800, 0x2C00, 0xA000, 0xA800, 0xD800, 0x10000, 0x1D800),
}

SCRIPTS = list(_STARTS)
RANGES = sorted((start, k) for k, starts in enumerate(_STARTS.values()) for start in starts)
