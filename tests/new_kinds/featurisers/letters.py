from dataclasses import dataclass, replace

import numpy as np

from fastlr.data.validation import validated
from fastlr.featurisers.featuriser import Featuriser, Spelling
from fastlr.parts.records import TEXT_COLUMN


@dataclass(frozen=True)
class Letters(Featuriser):
    kind = "letters"
    inputs = (TEXT_COLUMN,)

    alphabet: str = ""

    n_features = property(lambda self: len(self.alphabet))

    def tune(self, corpus, plan, loss, say):
        def loss_of(letters):
            return loss(letters.transform(corpus.sample))

        return min((replace(self, alphabet=x) for x in ("xyz", "abcdef")), key=loss_of)

    def count(self, part, notes):
        texts = map(part.texts.text, range(len(part)))
        counts = np.array([list(map(text.count, self.alphabet)) for text in texts], np.float32)
        return validated(counts, 1, training=True).arrays

    def spellings(self, data, features):
        return [Spelling(self.alphabet[k], rows=3) for k in features]

    def settings(self):
        return {"alphabet": self.alphabet}
